"""Each rule's example is what its page shows, and the pages are up to date."""

from inspect import cleandoc
from pathlib import Path

import pytest

from codemods.rules import RULES
from codemods.rules.__main__ import pages
from tests.helpers import findings, rewritten


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_example(rule):
    example = rule.example
    sources = {example.path: example.before}
    if example.path.endswith(".sh"):  # launch lines change only for a script that is converted
        script = RULES["data-parallel"].example
        sources |= rewritten({script.path: script.before}, "data-parallel")
    assert {finding.rule for finding in findings(sources, rule.name, shard=True)} == {rule.name}
    after = rewritten(sources, rule.name, unsafe_fixes=True, shard=True)[example.path].decode()
    assert after == cleandoc(example.after or example.before) + "\n"


def test_pages_are_up_to_date():
    folder = Path(__file__).parents[2] / "docs" / "rules"
    written = {path.name: path.read_text(encoding="utf-8") for path in folder.iterdir()}
    assert written == pages(), "run: python -m codemods.rules docs/rules"

"""Each rule's example is what its page shows, and the pages are up to date."""

from importlib import import_module
from inspect import cleandoc
from pathlib import Path

import pytest

from codemods.rules import RULES
from codemods.rules.__main__ import pages, write_pages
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


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_a_rule_is_in_the_file_of_its_group_and_name(rule):
    assert import_module(f"codemods.rules.{rule.group}.{rule.name.replace('-', '_')}").RULE is rule


def test_pages_are_up_to_date():
    folder = Path(__file__).parents[2] / "docs" / "rules"
    assert not write_pages(folder), "these pages were out of date and have been written again; commit them"
    assert {path.name for path in folder.iterdir()} == set(pages()), "delete the pages of removed rules"

import ast
import json
from dataclasses import replace

import pytest

from codemods import engine, rules
from codemods.editing.edits import fix
from codemods.editing.edits import replace as replace_node
from codemods.options import MAX_SOURCE_BYTES, Options
from codemods.rules.base import Diagnosis
from tests.helpers import as_files, findings, rewritten

OLD = "import torch\nloss = torch.ones(2).sum()\nprint(loss.data[0])"
GUARDED = "def report(loss): return loss.data[0]"


def with_rule(monkeypatch, find):
    monkeypatch.setitem(rules.RULES, "volatile", replace(rules.RULES["volatile"], find=find))


@pytest.mark.parametrize(
    ("comment", "count"),
    [("ignore", 0), ("ignore[scalar-index]", 0), ("ignore[a, legacy]", 0), ("ignore[ddp]", 1)],
)
def test_a_comment_silences_its_line(comment, count):
    assert len(findings(f"{OLD}  # migrate-ddp: {comment}")) == count


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"print 'hello'\n", "print"),
        (b"value = of newer syntax\n", "as Python 3."),
        (b"\x00\x01\x02", "null"),
        (b"x = '\xff'\n", "encoding"),
        (b"if x:\n        a\n\tb\n", "tabs"),
        (b"#" * (MAX_SOURCE_BYTES + 1), "MB"),
        (b"x = " + b"(" * 300 + b")" * 300, "nested"),
        (b"x = 1" + b" + 1" * 20_000, "nested"),
    ],
    ids=[
        "Python 2",
        "newer",
        "binary",
        "not UTF-8",
        "mixed indentation",
        "too large",
        "deep brackets",
        "long chain",
    ],
)
def test_an_unreadable_file_is_named_and_the_rest_is_fixed(content, cause):
    files = {"bad.py": b"import torch\n\n" + content, "unrelated.py": content, "good.py": OLD}
    result = engine.rewrite(as_files(files), Options())
    (problem,), (note,) = result.problems, result.notes
    assert (problem.path, note.path) == ("bad.py", "unrelated.py")
    assert cause in note.message
    assert list(result.changes) == ["good.py"]


def test_a_rule_that_raises_is_reported_with_its_file(monkeypatch):
    def find(project):
        for node in project.modules[0].nodes(ast.Call):
            raise KeyError(node.lineno)

    with_rule(monkeypatch, find)
    result = engine.rewrite(as_files(OLD), Options())
    assert [(problem.path, "volatile" in problem.message) for problem in result.problems] == [
        ("model.py", True)
    ]
    assert b"loss.item()" in result.changes["model.py"]


def test_fixes_that_never_settle_hide_no_finding(monkeypatch):
    def find(project):
        last = project.modules[0].nodes(ast.Constant)[-1]
        yield Diagnosis(last, "restless", fix(replace_node(last, str(last.value + 1))))

    for name in ("volatile", "variable-type"):
        monkeypatch.setitem(rules.RULES, name, replace(rules.RULES[name], find=find))
    result = engine.rewrite(as_files("count = 0"), Options(select=("volatile", "variable-type")))
    assert {finding.rule for finding in result.remaining} == {"volatile", "variable-type"}


def test_a_fix_that_does_not_parse_is_undone(monkeypatch):
    def find(project):
        first = project.modules[0].nodes(ast.Constant)[0]
        yield Diagnosis(first, "broken", fix(replace_node(first, "(")))

    with_rule(monkeypatch, find)
    result = engine.rewrite(as_files(OLD), Options())
    assert "was undone" in result.problems[0].message
    assert result.changes["model.py"].decode() == OLD.replace(".data[0]", ".item()") + "\n"


def test_a_notebook_keeps_its_outputs_and_metadata():
    def notebook(reading):
        outputs = [{"output_type": "stream", "name": "stdout", "text": ["loss.data[0] é\n"]}]
        lines = ["%matplotlib inline\n", "!ls\n", "import torch\n", "loss = torch.ones(2).sum()"]
        cells = [
            {"cell_type": "markdown", "metadata": {}, "source": ["loss.data[0]"]},
            {"cell_type": "code", "metadata": {"tags": ["a"]}, "outputs": [], "source": lines},
            {
                "cell_type": "code",
                "execution_count": 7,
                "metadata": {},
                "outputs": outputs,
                "source": [reading],
            },
        ]
        return json.dumps({"cells": cells, "metadata": {"z": 1.0}, "nbformat": 4}, indent=1).encode()

    assert rewritten({"a.ipynb": notebook("loss.data[0]")}) == {"a.ipynb": notebook("loss.item()")}

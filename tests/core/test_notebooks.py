"""What people keep in notebooks besides Python."""

import json

import pytest

from codemods import engine
from codemods.options import Options
from tests.helpers import findings, rewritten

OLD = "import torch\nloss = torch.ones(2).sum()\nloss.data[0]"


def notebook(*cells, **metadata):
    cells = [
        {"cell_type": "code", "metadata": {}, "source": cell.splitlines(True)}
        if isinstance(cell, str)
        else cell
        for cell in cells
    ]
    return {"a.ipynb": json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4}, indent=1).encode()}


@pytest.mark.parametrize(
    "cell",
    [
        "!python train.py \\\n    --lr 1",
        "for lr in 1, 2:\n  !echo $lr \\\ndone\n  print(lr)",
        "!{sys.executable} -m pip list\n!$command",
        "first, second = !ls",
        "conda list",
        "torch.nn.*Loss?",
        "text = ('%d'\n        %count)",
        "%%bash\nif true; then :; fi",
        {"cell_type": "of a later version", "metadata": {}},
    ],
)
def test_what_only_ipython_reads_is_kept(cell):
    assert rewritten(notebook(cell, OLD)) == notebook(cell, OLD.replace(".data[0]", ".item()"))


def test_a_cell_magic_stays_in_the_first_line():
    result = rewritten(notebook("%%time\ndef report(loss): return loss.data[0]"))
    assert json.loads(result["a.ipynb"])["cells"][0]["source"][:2] == [
        "%%time\n",
        "import ddp_support as ddp\n",
    ]


def test_a_notebook_in_another_language_is_no_problem():
    assert not findings(notebook("require 'torch'", language_info={"name": "lua"}))


def test_a_finding_has_its_line_in_the_file():
    files = notebook("!ls \\\n -l", OLD)
    [finding] = findings(files)
    assert b"loss.data[0]" in files["a.ipynb"].splitlines()[finding.line - 1]


def test_the_cell_that_does_not_parse_is_named():
    [problem] = engine.check(notebook(OLD, "a = 1\nb = = 2", "c = 3"), Options()).notes
    assert "line 2 of cell 2" in problem.message

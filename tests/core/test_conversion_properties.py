"""However a script is named, imported and saved, it is converted whole and still computes the same."""

import re
import sys
from types import ModuleType

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from codemods import engine
from codemods.options import MAX_SOURCE_BYTES, Options
from tests.helpers import as_files, rewritten

SAMPLE = """\
{head}{imports}
import io  # one


def {train}({file}):  # two
    {net} = {torch}.nn.Linear(2, 1){separator}\xe9 = "\xe9"; {net} = {wrap}({gap}{net})
    for {x} in {torch}.randn(2, 4, 2): {net}({x}).sum().backward()  # three
    {torch}.save({gap}{net}.module.weight.grad, {file})


if __name__ == "__main__": result = io.BytesIO(); {train}(result)  # four"""
IMPORTS = [
    ("import torch", "torch", "torch.nn.DataParallel"),
    ("import torch as th; from torch import nn", "th", "nn.parallel.DataParallel"),
    ("import torch\nfrom torch.nn import DataParallel as DP", "torch", "DP"),
]
HEADS = ["", "#!/usr/bin/env python\n", '"""About."""\n', "from __future__ import annotations\n", "\f"]
NAMES = st.sampled_from(["ddp", "ddp_support"]) | st.from_regex(r"[a-z\xe4]\d?_", fullmatch=True)


@st.composite
def samples(draw):
    imports, torch_name, wrap = draw(st.sampled_from(IMPORTS))
    names = draw(st.lists(NAMES, min_size=4, max_size=4, unique=True))
    text = SAMPLE.format(
        head=draw(st.sampled_from(HEADS)),
        imports=imports,
        torch=torch_name,
        wrap=wrap,
        separator=draw(st.sampled_from(["; ", "\n    ", "; \\\n        "])),
        gap=draw(st.sampled_from(["", " ", "  # inside\n        "])),
        **dict(zip(("train", "file", "net", "x"), names, strict=True)),
    )
    text = text.replace("    ", draw(st.sampled_from(["    ", "  ", "\t"])))
    ends = draw(st.sampled_from([["\n"], ["\r\n"], ["\n", "\r\n"]]))
    text = "".join(line + ends[number % len(ends)] for number, line in enumerate(text.split("\n")))
    return draw(st.sampled_from([text, text.rstrip()])).encode(draw(st.sampled_from(["utf-8", "utf-8-sig"])))


def result_of(files):
    scope = {"__name__": "__main__"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "ddp_support", support := ModuleType("ddp_support"))
        exec(files.get("ddp_support.py", ""), vars(support))
        torch.manual_seed(0)
        exec(files["train.py"], scope)
    scope["result"].seek(0)
    return torch.load(scope["result"])


@settings(max_examples=20, derandomize=True, database=None, deadline=None)
@given(samples())
def test_the_conversion_is_the_same_program(content):
    files = rewritten({"train.py": content})
    assert re.findall(rb"\.(setup|parallelize)\(", files["train.py"]) == [b"parallelize", b"setup"]
    assert re.findall(rb"#[^\r\n]*", files["train.py"]) == re.findall(rb"#[^\r\n]*", content)
    assert torch.equal(result_of(files), result_of({"train.py": content}))


@pytest.mark.parametrize("content", [b"print 'saved'", b"\0", b"#" * (MAX_SOURCE_BYTES + 1)], ids=len)
def test_a_script_that_imports_a_skipped_file_is_not_converted(content):
    script = "import torch, helper\nhelper.train(torch.nn.DataParallel(torch.nn.Linear(2, 2)))"
    result = engine.rewrite(as_files({"train.py": script, "helper.py": content}), Options())
    assert not result.changes
    assert [problem.path for problem in result.problems] == ["helper.py"]
    assert ["helper.py" in finding.message for finding in result.remaining] == [True]

"""However a sample is named, imported and saved, its rewrite is the same program."""

import ast
import keyword
import re
import sys
from types import ModuleType

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import rewritten

SAMPLE = '''\
{head}{imports}

# Caf\xe9: a comment that must stay
{unrelated} = "taken"


class {cls}({nn}.Module):
    """A docstring."""

    def __init__({self}):
        super().__init__()
        {self}.layer = {nn}.Linear(2, 2){separator}{self}.{mask} = {torch}.ones(2)  # one for each column
        {self}.{bank} = []
        for index in range(2): {self}.{bank}.append({torch}.full((2,), index + 2.0))

    def forward({self}, {x}):
        \xe9 = "\xe9"; {x} = {x} * {self}.{mask} + next({self}.parameters())[0]
        return {self}.layer({x} * {self}.{bank}[1])  # the last comment'''
IMPORTS = [
    ("import torch\nimport torch.nn as nn", "torch", "nn"),
    ("import torch as th", "th", "th.nn"),
    ("import torch\nfrom torch import nn as layers", "torch", "layers"),
    ("import torch.nn, torch", "torch", "torch.nn"),
]
HEADS = ["", "#!/usr/bin/env python\n", '"""About."""\n', "from __future__ import annotations\n", "\f\n"]
TAKEN = {
    "torch",
    "nn",
    "th",
    "layers",
    "layer",
    "index",
    "range",
    "next",
    "super",
    "forward",
    *dir(torch.nn.Module()),
}
NAMES = st.from_regex(r"[a-z\xe4][a-z0-9_]{0,6}", fullmatch=True).filter(
    lambda name: name not in TAKEN and not keyword.iskeyword(name)
)


@st.composite
def samples(draw):
    imports, torch_name, nn_name = draw(st.sampled_from(IMPORTS))
    roles = ("cls", "self", "mask", "bank", "x")
    names = dict(zip(roles, draw(st.lists(NAMES, min_size=5, max_size=5, unique=True)), strict=True))
    text = SAMPLE.format(
        head=draw(st.sampled_from(HEADS)),
        imports=imports,
        torch=torch_name,
        nn=nn_name,
        unrelated=draw(st.sampled_from(["other_", "ddp", "ddp_support"])),
        separator=draw(st.sampled_from(["; ", "\n        "])),
        **names,
    )
    text = text.replace("    ", draw(st.sampled_from(["    ", "  ", "\t"]))) + draw(
        st.sampled_from(["", "\n"])
    )
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "latin-1"]))
    text = "# coding: latin-1\n" * (encoding == "latin-1") + text
    newline = draw(st.sampled_from(["\n", "\r\n"]))
    return text.replace("\n", newline).encode(encoding), encoding, newline, names["cls"]


def built(files, name):
    support = sys.modules["ddp_support"] = ModuleType("ddp_support")
    scope = {}
    try:
        exec(files.get("ddp_support.py", ""), vars(support))
        exec(compile(files["model.py"], "model.py", "exec"), scope)
    finally:
        del sys.modules["ddp_support"]
    torch.manual_seed(0)
    return scope[name]()


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(samples())
def test_the_rewrite_is_the_same_program(sample):
    content, encoding, newline, name = sample
    files = rewritten(content)
    before, after = content.decode(encoding), files["model.py"].decode(encoding)
    assert files["model.py"][:3] == content[:3]
    assert re.findall("#.*", after) == re.findall("#.*", before)
    assert set(re.findall("\r?\n", after)) == {newline}
    assert after.endswith("\n") == before.endswith("\n")
    assert ast.get_docstring(ast.parse(after)) == ast.get_docstring(ast.parse(before))
    old, new = built({"model.py": content}, name), built(files, name)
    assert torch.equal(old(torch.ones(1, 2)), new(torch.ones(1, 2)))
    assert list(old.state_dict()) == list(new.state_dict())
    assert len(list(new.buffers())) == 3

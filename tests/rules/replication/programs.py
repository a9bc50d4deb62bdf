"""Builds the small programs of these tests, and reads their samples."""

import re
from inspect import cleandoc
from pathlib import Path
from textwrap import indent

import pytest

from tests.helpers import as_files, findings, rewritten

SAMPLES = Path(__file__).with_name("samples")
IMPORTS = "import torch\nfrom torch import nn\n\n"
COMPARE = "agree(model(x), net(x))"
WRAPPED = """
import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4))
if torch.cuda.device_count() > 1:
    model = nn.DataParallel(model)
"""
SCALE = """
class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = {gain}

    def forward(self, x):
        return {forward}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.Sequential(Scale())

    def forward(self, x):
        return self.parts(x)

x = torch.ones(4, 2)
"""


def each(**cases):
    """Runs a test for each case, which it takes as `case`."""
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def sample_files(name):
    """A sample as `model.py`, with the shared classifier if it imports that."""
    source = (SAMPLES / f"{name.replace('-', '_')}.py").read_bytes()
    shared = {"classifier.py": (SAMPLES / "classifier.py").read_bytes()}
    return {"model.py": source} | (shared if b"from classifier import" in source else {})


def each_sample_case(rule):
    """Runs a test for the name of each case in a rule's sample.

    A class `Case...` is a module that takes rows of four numbers. A function `case_...(parallel, x)` wraps
    its own model if `parallel` is set, and returns a tensor.
    """
    names = re.findall(
        r"^(?:class|def) (Case\w+|case_\w+)", sample_files(rule)["model.py"].decode(), re.MULTILINE
    )
    assert names
    return pytest.mark.parametrize("case", names)


def program(forward, use=COMPARE, setup="", above="", signature="x", wrap="nn.DataParallel(net)"):
    """`net` is a `Net` with one `linear` layer, `model` wraps it, and `x` has six rows of four."""

    def block(code, depth=0):
        return indent(cleandoc(code), "    " * depth)

    return (
        f"\n{block(above)}\n\nclass Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        f"        self.linear = nn.Linear(4, 4)\n{block(setup, 2)}\n\n"
        f"    def forward(self, {signature}):\n{block(forward, 2)}\n\n"
        f"net, x = Net().cuda(), torch.randn(6, 4).cuda()\nmodel = {wrap}\n{block(use)}\n"
    )


def module(setup, forward, rest=""):
    """Only a class `Model`, with `rest` as further members. `; ` separates the lines of a method."""

    def body(lines):
        return indent(lines.replace("; ", "\n"), " " * 8)

    return (
        f"{IMPORTS}class Model(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{body(setup)}\n\n"
        f"    def forward(self, x):\n{body(forward)}\n\n{indent(rest, '    ')}\n"
    ).encode()


def scale_program(use, gain="torch.tensor([1.001, 2.003])", forward="x * self.gain"):
    """`Net` holds a `Scale`, whose `gain` is a plain attribute. `x` has four rows of two."""
    return (IMPORTS + SCALE.format(gain=gain, forward=forward) + use + "\n").encode()


def with_imports(code):
    return (IMPORTS + cleandoc(code) + "\n").encode()


def assert_only_reported(source, rule, fix=None):
    """The source has one finding, and the default fixes leave it unchanged."""
    assert [(finding.rule, finding.fix) for finding in findings(source)] == [(rule, fix)]
    assert rewritten(source) == as_files(source)


def assert_unsafe_fix_adds_parameters(source, rule):
    def count(code):
        scope = {}
        exec(code.replace(b"'cuda'", b"'meta'"), scope)
        return len(list(scope["Model"]().parameters()))

    assert_only_reported(source, rule, "unsafe")
    assert count(rewritten(source, unsafe_fixes=True)["model.py"]) > count(source)

"""Builds the small programs that the `two_gpus` fixture judges."""

from inspect import cleandoc
from textwrap import indent

import pytest

COMPARE = "agree(model(x), net(x))"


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


def each(**cases):
    """Runs a test for each case, which it takes as `case`."""
    return pytest.mark.parametrize("case", cases.values(), ids=cases)

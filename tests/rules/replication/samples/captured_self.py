"""Methods and closures that refer to the original module.

Some retell a public bug report, which their docstring names.
"""

import functools
from functools import partial

import torch
from torch import nn
from torch.nn import Module
from torch.nn import functional as F


class Numbered:
    def __init__(self, owner, prefix):
        self.owner, self.prefix = owner, prefix

    def __getitem__(self, index):
        return getattr(self.owner, f"{self.prefix}{index}")


class CaseProxy(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module("layer0", nn.Linear(4, 4))
        self.layers = Numbered(self, "layer")

    def forward(self, x):
        return self.layers[0](x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def encode(self, x):
        return self.linear(x).tanh()

    def forward(self, x):
        return self.encode(x)


class CaseBoundMethod(Block):
    def __init__(self, plain=False):
        super().__init__()
        self.step = torch.tanh if plain else self.encode

    def forward(self, x):
        return self.step(x)


class CaseMethodsInDict(Block):
    def __init__(self):
        super().__init__()
        self.modes = {"encode": self.encode, "twice": lambda x: self.linear(self.linear(x))}

    def forward(self, x):
        return self.modes["encode"](x) + self.modes["twice"](x)


class CaseChosenForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.forward = self.residual

    def residual(self, x):
        return x + self.linear(x)


class CasePartial(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.apply_weight = partial(F.linear, weight=self.weight)

    def forward(self, x):
        return self.apply_weight(x)


class CaseClosureOverLocalLayer(nn.Module):
    def __init__(self):
        super().__init__()
        linear = nn.Linear(4, 4)

        def branch(x):
            return linear(x).relu()

        self.branch = branch
        self.linear = linear

    def forward(self, x):
        return self.branch(x)


class CaseMethodOfChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()
        self.encode = self.block.encode

    def forward(self, x):
        return self.encode(x)


class CaseLambdaChosenInHelper(nn.Module):
    """pytorch/pytorch, on lambda functions under DataParallel."""

    def __init__(self, deep=True):
        super().__init__()
        self.deep, self.inner, self.outer = deep, nn.Linear(4, 4), nn.Linear(4, 2)
        self.choose()

    def choose(self):
        self.route = (lambda x: self.outer(self.inner(x))) if self.deep else (lambda x: self.outer(x))

    def forward(self, x):
        return self.route(x)


class CaseOperationChosenByMode(nn.Module):
    """pytorch/pytorch, on a method that is stored in an attribute."""

    def __init__(self, mode="gated"):
        super().__init__()
        self.gate = nn.Linear(4, 4)
        if mode == "gated":
            self.operation = self._gated
        else:
            self.operation = torch.tanh

    def _gated(self, x):
        return x * self.gate(x).sigmoid()

    def forward(self, x):
        return self.operation(x)


class Scanning:
    def prepare(self):
        self.mix = nn.Linear(4, 4)
        self.forward = self.scan

    def scan(self, x):
        return self.mix(x).cumsum(1)


class CaseForwardChosenByMixin(nn.Module, Scanning):
    """MzeroMiko/VMamba: a mixin assigns `forward`."""

    def __init__(self):
        super().__init__()
        self.prepare()


class CasePartialMethod(Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.run = functools.partial(self._run, scale=2)

    def _run(self, x, scale):
        return self.fc(x) * scale

    def forward(self, x):
        return self.run(x)


class CaseGetattrMethod(Module):
    def __init__(self, mode="one"):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.fn = getattr(self, "forward_" + mode)

    def forward_one(self, x):
        return self.fc(x)

    def forward(self, x):
        return self.fn(x)


class CaseLambdaTensor(Module):
    def __init__(self):
        super().__init__()
        mean = torch.rand(4)
        self.norm = lambda x: x - mean

    def forward(self, x):
        return self.norm(x)


class CaseLambdaList(Module):
    def __init__(self):
        super().__init__()
        self.fcs = nn.ModuleList([nn.Linear(4, 4) for _ in range(2)])
        self.ops = [lambda x, m=m: m(x).relu() for m in self.fcs]

    def forward(self, x):
        for op in self.ops:
            x = op(x)
        return x

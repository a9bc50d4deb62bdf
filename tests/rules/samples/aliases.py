"""Attributes that lead from a replica back to its original."""

import weakref
from collections import OrderedDict
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def encode(self, x):
        return self.linear(x).tanh()

    def forward(self, x):
        return self.encode(x)


def make(kind):
    return getattr(nn, kind)(4, 4)


class CaseParameterTuple(nn.Module):
    def __init__(self, split=True):
        super().__init__()
        self.split = split
        if split:
            self.left = nn.Parameter(torch.randn(4, 2))
            self.right = nn.Parameter(torch.randn(4, 2), requires_grad=False)
            self.bank = (self.left, self.right)
        else:
            self.bank = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        if not self.split:
            return x @ self.bank
        return x @ torch.cat(self.bank, 1)


class CaseParameterTupleOtherBranch(nn.Sequential):
    def __init__(self):
        super().__init__(CaseParameterTuple(split=False), CaseParameterTuple())


class CaseBufferList(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.rand(4))
        self.register_buffer("bias", torch.rand(4))
        self.affine = [self.gain, self.bias]

    def forward(self, x):
        return x * self.affine[0] + self.affine[1]


class CaseBuffersRegisteredByName(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernels = []
        for level in range(2):
            self.register_buffer(f"kernel{level}", torch.rand(4, 4))
            self.kernels.append(getattr(self, f"kernel{level}"))

    def forward(self, x):
        for kernel in self.kernels:
            x = x @ kernel
        return x


class CaseParametersRegisteredByName(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = []
        for level in range(2):
            gain = nn.Parameter(torch.rand(4))
            self.gains.append(gain)
            self.register_parameter(f"gain{level}", gain)

    def forward(self, x):
        return x * self.gains[0] * self.gains[1]


class CaseWeightsOfLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.weights = {"first": self.first.weight, "second": self.second.weight}

    def forward(self, x):
        return F.linear(F.linear(x, self.weights["first"]), self.weights["second"])


class CaseCachedParameterDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)
        self.start = OrderedDict((name, p) for name, p in self.named_parameters() if p.requires_grad)

    def predict(self, x, weights):
        return F.linear(x, weights["head.weight"], weights["head.bias"])

    def forward(self, x):
        rows = []
        for row in x:
            slopes = torch.autograd.grad(
                self.predict(row, self.start).sum(), self.start.values(), create_graph=True
            )
            pairs = zip(self.start.items(), slopes, strict=True)
            rows.append(self.predict(row, {name: p - 0.1 * slope for (name, p), slope in pairs}))
        return torch.stack(rows)


class CaseParameterListOfChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()
        self.flat = list(self.block.parameters())

    def forward(self, x):
        return F.linear(x, *self.flat)


class CaseLayerList(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()
        self.stages = [self.first, nn.ReLU(), self.second]

    def forward(self, x):
        for stage in self.stages:
            x = stage(x)
        return x


class CaseAddModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = {}
        for level in (0.5, 1.0):
            self.heads[level] = make("Linear")
            self.add_module(f"head{len(self.heads)}", self.heads[level])

    def forward(self, x):
        return sum(head(x) for head in self.heads.values())


class CaseSetattr(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = []
        self.add_cells()

    def add_cells(self):
        for index in range(2):
            cell = Block()
            setattr(self, f"cell{index}", cell)
            self.cells.append(cell)

    def forward(self, x):
        return self.cells[1].encode(self.cells[0].linear(x))


class CaseLocalListRegisteredLater(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Linear(4, 4) for _ in range(3)]
        self.tail = layers[1:]
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return self.body(x) + self.tail[0](x)


class CaseChildren(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(Block(), Block())
        self.parts = list(self.body.children())

    def forward(self, x):
        return self.parts[1](x)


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


class ByWeakReference(nn.Module):
    def __init__(self, owner):
        super().__init__()
        self.owner = weakref.ref(owner)

    def forward(self, x):
        return x * self.owner().gain


class ByHiddenAttribute(nn.Module):
    def __init__(self, above):
        super().__init__()
        object.__setattr__(self, "above", above)

    def forward(self, x):
        return x + self.above.gain


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class CaseBackReferences(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(4))
        self.body = nn.Sequential(
            ByWeakReference(self), ByHiddenAttribute(self), Apply(lambda x: x - self.gain)
        )

    def forward(self, x):
        """The docstring stays first."""
        return self.body(x)


class Borrower(nn.Module):
    def __init__(self, lent):
        super().__init__()
        self.lent = [lent]

    def forward(self, x):
        return self.lent[0](x)


class CaseBorrowedSibling(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(4, 4)
        self.borrower = Borrower(self.shared)

    def forward(self, x):
        return self.borrower(self.shared(x))


class CaseCachedDictInChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.learner = CaseCachedParameterDict()

    def forward(self, x):
        return self.learner(x)

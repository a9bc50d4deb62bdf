"""Containers of layers that are registered already."""

import functools
import itertools

from torch import nn
from torch.nn import Module
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def encode(self, x):
        return self.linear(x).tanh()

    def forward(self, x):
        return self.encode(x)


class CaseLayerList(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()
        self.stages = [self.first, nn.ReLU(), self.second]

    def forward(self, x):
        for stage in self.stages:
            x = stage(x)
        return x


def make(kind):
    return getattr(nn, kind)(4, 4)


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


class CaseNestedLayers(Module):
    def __init__(self):
        super().__init__()
        self.stages = []
        for i in range(2):
            row = []
            for j in range(2):
                m = nn.Linear(4, 4)
                self.add_module(f"layer{i}_{j}", m)
                row.append(m)
            self.stages.append(row)

    def forward(self, x):
        for row in self.stages:
            for m in row:
                x = m(x)
        return x


class CaseChain(Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.enc, self.dec = [self.a], (self.b,)

    def forward(self, x):
        for m in itertools.chain(self.enc, self.dec):
            x = m(x)
        return x


class CaseCheckpointed(Module):
    def __init__(self):
        super().__init__()
        self.blocks = [nn.Linear(4, 4) for _ in range(2)]
        for i, b in enumerate(self.blocks):
            self.add_module(str(i), b)

    def forward(self, x):
        for b in self.blocks:
            x = checkpoint(b, x, use_reentrant=False)
        return x


class CaseReduceLayers(Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4), nn.Tanh()]
        self.seq = nn.Sequential(*self.layers)

    def forward(self, x):
        return functools.reduce(lambda h, f: f(h), self.layers, x)


class CaseAliasWeightOnly(Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.lookup = {"fc": self.fc}

    def forward(self, x):
        return x @ self.lookup["fc"].weight

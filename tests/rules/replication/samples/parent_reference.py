"""Layers that refer to their parent module."""

import weakref

import torch
from torch import nn
from torch.nn import Module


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


class Child(Module):
    def forward(self, x):
        return self.root[0].fc(x)


class CaseOutsideBackRef(Module):
    def __init__(self):
        super().__init__()
        self.fc, self.child = nn.Linear(4, 4), Child()
        self.child.root = (self,)

    def forward(self, x):
        return self.child(x)

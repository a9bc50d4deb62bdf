"""Containers of parameters and buffers that are registered already."""

import collections
import copy
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import Module, Parameter
from torch.nn import functional as F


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


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def encode(self, x):
        return self.linear(x).tanh()

    def forward(self, x):
        return self.encode(x)


class CaseParameterListOfChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()
        self.flat = list(self.block.parameters())

    def forward(self, x):
        return F.linear(x, *self.flat)


class CaseCachedDictInChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.learner = CaseCachedParameterDict()

    def forward(self, x):
        return self.learner(x)


class CaseTupleProperty(Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = Parameter(torch.rand(4)), Parameter(torch.rand(4))
        self._ab = self.a, self.b

    @property
    def ab(self):
        return self._ab

    def forward(self, x):
        a, b = self.ab
        return a * x + b


class Net(Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)

    def weights(self):
        return collections.OrderedDict(self.named_parameters())

    def forward(self, x, w=None):
        w = w or self.weights()
        return F.linear(x, w["fc.weight"], w["fc.bias"])


class CaseMamlHelperCached(Module):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.theta = self.net.weights()

    def forward(self, x):
        return self.net(x, self.theta)


class CaseMamlLoopCached(Module):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.theta = {}
        for n, p in self.net.named_parameters():
            self.theta[n] = p

    def forward(self, x):
        fast = copy.copy(self.theta)
        return self.net(x, w={k: v * 0.5 for k, v in fast.items()})


class CaseFunctionalCall(Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)
        self.params = dict(self.fc.named_parameters())

    def forward(self, x):
        return torch.func.functional_call(self.fc, self.params, (x,))

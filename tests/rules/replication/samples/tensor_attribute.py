"""Tensors in plain attributes. Some retell a public bug report, which their docstring names."""

import math

import numpy as np
import torch
from torch import nn
from torch.autograd import Variable
from torch.nn import Module
from torch.nn import functional as F


class CaseAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.tensor([0.1, 0.2, 0.3, 0.4]).view(1, 4)  # per channel

    def forward(self, x):
        return x - self.mean


class CaseAttributeBuiltInSteps(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = torch.ones(4, 4)
        self.mask = torch.tril(self.mask)
        self.mask[0, 0] = 2
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return F.linear(x, self.linear.weight * self.mask)


def ramp(slope):
    return torch.from_numpy(np.arange(4, dtype=np.float32) * slope)


class CaseAttributeOrNone(nn.Module):
    def __init__(self, shifted=True):
        super().__init__()
        if shifted:
            self.shift = Variable(ramp(2))
        else:
            self.shift = None

    def forward(self, x):
        if self.shift is not None:
            x += self.shift
        return x


class CaseAttributeOrNumber(nn.Module):
    def __init__(self, per_channel=True):
        super().__init__()
        self.scale = ramp(1) if per_channel else 2.0

    def forward(self, x):
        return self.scale * x


class CaseAttributesInOneStatement(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = -torch.ones(4), torch.ones(4)

    def forward(self, x):
        return torch.max(torch.min(x, self.high), self.low)


class CaseAttributeFromMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.build()

    def build(self):
        self.table = torch.randn(10, 4)

    def forward(self, x):
        return self.table[x.argmax(1)]


class CaseAttributeOnFirstGpu(nn.Module):
    def __init__(self):
        super().__init__()
        self.basis: torch.Tensor = torch.eye(4).cuda()

    def forward(self, x):
        return torch.einsum("bi,ij->bj", x, self.basis)


class CaseAttributeIntoLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = torch.arange(4)
        self.embedding = nn.Embedding(4, 4)

    def forward(self, x):
        return x @ self.embedding(self.positions)


class CaseAttributeInConcatenation(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = torch.ones(1, 2)

    def forward(self, x):
        return torch.cat([self.token.expand(len(x), -1), x], dim=1)


class CaseAttributeBehindProperty(nn.Module):
    def __init__(self):
        super().__init__()
        self._offsets = ramp(3)

    @property
    def offsets(self):
        return self._offsets.unsqueeze(0)

    def forward(self, x):
        return x + self.offsets


class Normalizer(nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.mean = mean


class CaseAttributeOfBaseClass(Normalizer):
    def __init__(self):
        super().__init__(torch.full((4,), 0.5))

    def forward(self, x):
        return x - self.mean


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.anchors = torch.rand(4, 4)


class CaseAttributeOfChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.holder = Holder()

    def forward(self, x):
        return x @ self.holder.anchors


class CaseAttributesByName(nn.Module):
    def __init__(self):
        super().__init__()
        for level in range(2):
            setattr(self, f"ramp{level}", ramp(level))

    def forward(self, x):
        for level in range(2):
            x = x + getattr(self, f"ramp{level}")
        return x


class CaseMeetsASum(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.ones(1)

    def forward(self, x):
        return x * torch.sigmoid(x.sum(1).add(self.offset)).to(x.device)[:, None]


class CasePedestal(nn.Module):
    """jorge-pessoa/pytorch-gdn: a constant that a helper builds and moves once."""

    def __init__(self):
        super().__init__()
        self.offset = torch.FloatTensor([0.1])
        self.build(torch.device("cpu"))

    def build(self, device):
        self.floor = self.offset**2
        self.root = nn.Parameter((torch.ones(4) + self.floor).sqrt())
        self.floor = self.floor.to(device)

    def forward(self, x):
        return x / (self.root**2 - self.floor)


class CaseAnchors(nn.Module):
    """lucastabelini/LaneATT: anchors that `to` moves by hand, and that NumPy draws."""

    def __init__(self):
        super().__init__()
        self.anchors, self.columns = self.generate()

    def generate(self):
        return torch.rand(1, 4), torch.randperm(4)

    def draw(self):
        return [anchor.numpy() for anchor in self.anchors]

    def to(self, *args):
        moved = super().to(*args)
        moved.anchors = moved.anchors.to(*args)
        moved.columns = moved.columns.to(*args)
        return moved

    def forward(self, x):
        proposals = torch.zeros(x.shape, device=x.device)
        proposals += self.anchors
        return proposals + x[:, self.columns]


def gauss(n, s):
    g = torch.Tensor([math.exp(-((i - n // 2) ** 2) / s) for i in range(n)])
    return g / g.sum()


class CaseSsimWindow(Module):
    def __init__(self):
        super().__init__()
        w = gauss(3, 1.5).unsqueeze(1)
        self.window = Variable(w.mm(w.t()).float().unsqueeze(0).unsqueeze(0).contiguous())

    def forward(self, x):
        return _filter(x[:, None, None].expand(-1, 1, 4, 4), self.window).flatten(1)


def _filter(img, window):
    return F.conv2d(img, window, padding=1)


class Blur(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, k):
        return x * k

    @staticmethod
    def backward(ctx, g):
        return g, None


class CaseAutogradFunction(Module):
    def __init__(self):
        super().__init__()
        self.k = torch.ones(4)

    def forward(self, x):
        return Blur.apply(x, self.k)


class CasePositional(Module):
    def __init__(self):
        super().__init__()
        pe = torch.zeros(10, 4)
        pe[:, 0::2] = torch.sin(torch.arange(10).float()[:, None])
        self.pe = pe.unsqueeze(0)
        self.drop = nn.Dropout(0.0)

    def forward(self, x):
        x = x.unsqueeze(1)
        x = x + Variable(self.pe[:, : x.size(1)], requires_grad=False)
        return self.drop(x)


class CaseLossWeight(Module):
    def __init__(self):
        super().__init__()
        self.w = torch.FloatTensor([1, 2, 3, 4])

    def forward(self, x):
        return F.cross_entropy(x, x.argmax(1), weight=self.w, reduction="none")


class CaseNamedLikeAMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.half = torch.full((4,), 0.5)

    def forward(self, x):
        return x * self.half

"""Public bug reports, each retold as a small case. A docstring names the report."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F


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


class CaseRandomProjections(nn.Module):
    """chaoqichen/HTCN: a list of matrices with a hand-written `cuda`."""

    def __init__(self):
        super().__init__()
        self.projections = [torch.rand(2, 3) for _ in range(2)]

    def cuda(self):
        self.projections = [projection.cuda() for projection in self.projections]
        return super().cuda()

    def forward(self, x):
        halves = x.chunk(2, 1)
        first, second = (torch.mm(halves[i], self.projections[i]) for i in range(2))
        return first * second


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


class Resampler(nn.Module):
    def __init__(self, downsampling):
        super().__init__()
        self.downsampling = downsampling

    def forward(self, x):
        matrices = self.downsampling
        return torch.matmul(x, matrices[0])


class CaseMatricesFromTheCaller(Resampler):
    """gbouritsas/Neural3DMM: a list of matrices that is made where the index cannot see."""

    def __init__(self):
        super().__init__(eval("[torch.rand(4, 2)]"))


class CaseWindowOnOwnDevice(nn.Linear):
    """lucidrains/BS-RoFormer: a `device` property that asks the parameters."""

    def __init__(self):
        super().__init__(4, 4)
        self.window = partial(torch.hann_window, 4)

    @property
    def device(self):
        return next(self.parameters()).device

    def forward(self, x):
        return super().forward(x * self.window(device=self.device))


class CaseAccumulatedLogit(nn.Module):
    """shenweichen/DeepCTR-Torch: a sum that starts on the saved device."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.device, self.weight = device, nn.Parameter(torch.rand(4, 1))

    def forward(self, x):
        logit = torch.zeros([x.shape[0], 1]).to(self.device)
        logit += x.matmul(self.weight)
        return logit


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


class CaseDefaultParameters(nn.Linear):
    """tristandeleu/pytorch-meta: a layer that falls back on its own parameters."""

    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x, params=None):
        if params is None:
            params = dict(self.named_parameters())
        return F.linear(x, params["weight"], params.get("bias"))

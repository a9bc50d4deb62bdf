"""Tensors in lists, dicts and other containers.

Some retell a public bug report, which their docstring names.
"""

import functools
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, from_numpy, nn, zeros
from torch.nn import Module

Statistics = namedtuple("Statistics", "mean deviation")


def project(x, matrices, index):
    return x @ matrices[index]


class CaseComprehension(nn.Module):
    """The docstring stays first."""

    def __init__(self):
        super().__init__()
        self.matrices = [torch.randn(4, 4) for _ in range(3)]

    def forward(self, x):
        return project(x, self.matrices, -1) / len(self.matrices)


def ramp(slope):
    return torch.from_numpy(np.arange(4, dtype=np.float32) * slope)


def ramps(count):
    made = []
    for slope in range(count):
        made.append(ramp(slope))
    return made


class CaseFromHelper(nn.Module):
    def __init__(self):
        super().__init__()
        self.ramps = ramps(3)

    def forward(self, x):
        return sum(x * weight * index for index, weight in enumerate(self.ramps[1:]))


class CaseNested(nn.Module):
    def __init__(self):
        super().__init__()
        self.banks = defaultdict(list)
        for name in ("a", "b"):
            for slope in range(2):
                self.banks[name].append((ramp(slope), slope))

    def forward(self, x):
        for _, bank in self.banks.items():
            for weight, slope in bank:
                x = x + weight * slope
        return x


class CaseDictWithOddKeys(nn.Module):
    def __init__(self):
        super().__init__()
        self.shifts = OrderedDict()
        self.shifts["a.b"] = ramp(1)
        self.shifts[1, 2] = ramp(2)

    def forward(self, x):
        return x + self.shifts["a.b"] * self.shifts.get((1, 2))


class CaseLocalListFilledLater(nn.Module):
    def __init__(self):
        super().__init__()
        made = []
        self.made = made
        made += [ramp(1)]
        made.extend(ramps(2))

    def forward(self, x):
        return x @ torch.stack(self.made).T


class CaseNamedTuple(nn.Module):
    def __init__(self):
        super().__init__()
        self.statistics = Statistics(ramp(1), torch.ones(4))

    def forward(self, x):
        return (x - self.statistics.mean) / self.statistics.deviation


class CaseUnpacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = tuple(map(torch.as_tensor, ([1.0] * 4, [2.0] * 4)))

    def forward(self, x):
        gain, bias = self.pair
        return x * gain + bias


class CaseHandWrittenMove(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = [ramp(1), ramp(2)]

    def to(self, device):
        for index in range(len(self.filters)):
            self.filters[index] = self.filters[index].to(device)
        return super().to(device)

    def forward(self, x):
        return torch.cat([left * right for left, right in zip([x, x], self.filters, strict=True)], 1)


class CaseReassignedMove(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = {"edge": ramp(1)}

    def _apply(self, move):
        self.filters = {name: move(kernel) for name, kernel in self.filters.items()}
        return super()._apply(move)

    def forward(self, x):
        return x * self.filters["edge"]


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


def make_bank(n):
    for i in range(n):
        yield torch.ones(4) * i


class CaseGenerator(Module):
    def __init__(self):
        super().__init__()
        self.bank = list(make_bank(3))

    def forward(self, x):
        return x + self.bank[2]


def prep(h):
    h = np.array(h[::-1]).ravel()
    return torch.tensor(h, dtype=torch.get_default_dtype()).reshape(1, -1), torch.tensor(-h).float()


class CasePrep(Module):
    def __init__(self):
        super().__init__()
        self.filts = prep([1.0, 2.0, 3.0, 4.0])

    def forward(self, x):
        lo, hi = self.filts
        return x * lo + hi


class CaseAnnotatedList(Module):
    masks: list[Tensor]

    def __init__(self):
        super().__init__()
        self.masks: list[Tensor] = []
        i = 0
        while i < 2:
            self.masks += [zeros(4).bernoulli_(0.5).bool()]
            i += 1

    def forward(self, x):
        for m in reversed(self.masks):
            x = x.masked_fill(m, 0.0)
        return x


class CaseListTimes(Module):
    def __init__(self):
        super().__init__()
        self.b = [None] * 2
        for i in range(2):
            self.b[i] = from_numpy(np.ones(4, "f"))

    def forward(self, x):
        return functools.reduce(torch.add, self.b, x)


class CaseDictZip(Module):
    def __init__(self):
        super().__init__()
        self.t = dict(zip("ab", torch.randn(2, 4), strict=False))

    def forward(self, x):
        return sum([x * self.t[k] for k in self.t])


class CaseSplit(Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.randn(8, 4).chunk(2)

    def forward(self, x):
        return x @ self.parts[0] @ self.parts[1]


class CaseUnbindList(Module):
    def __init__(self):
        super().__init__()
        self.rows = list(torch.eye(4))

    def forward(self, x):
        return torch.stack([x.mv(r) for r in self.rows], 1)


@dataclass
class Stats:
    mean: Tensor
    std: Tensor


class CaseDataclass(Module):
    def __init__(self):
        super().__init__()
        self.stats = Stats(torch.zeros(4), torch.ones(4))

    def forward(self, x):
        return (x - self.stats.mean) / self.stats.std


class CaseDistribution(Module):
    def __init__(self):
        super().__init__()
        self.prior = torch.distributions.Normal(torch.zeros(4), torch.ones(4))

    def forward(self, x):
        return self.prior.log_prob(x)

"""Tensors that stay behind when a module is replicated."""

from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import torch as th
from torch import nn
from torch.autograd import Variable
from torch.nn import functional as F

Statistics = namedtuple("Statistics", "mean deviation")


def ramp(slope):
    return th.from_numpy(np.arange(4, dtype=np.float32) * slope)


def ramps(count):
    made = []
    for slope in range(count):
        made.append(ramp(slope))
    return made


def project(x, matrices, index):
    return x @ matrices[index]


class CaseAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = th.tensor([0.1, 0.2, 0.3, 0.4]).view(1, 4)  # per channel

    def forward(self, x):
        return x - self.mean


class CaseAttributeBuiltInSteps(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = th.ones(4, 4)
        self.mask = th.tril(self.mask)
        self.mask[0, 0] = 2
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return F.linear(x, self.linear.weight * self.mask)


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
        self.low, self.high = -th.ones(4), th.ones(4)

    def forward(self, x):
        return th.max(th.min(x, self.high), self.low)


class CaseAttributeFromMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.build()

    def build(self):
        self.table = th.randn(10, 4)

    def forward(self, x):
        return self.table[x.argmax(1)]


class CaseAttributeOnFirstGpu(nn.Module):
    def __init__(self):
        super().__init__()
        self.basis: th.Tensor = th.eye(4).cuda()

    def forward(self, x):
        return th.einsum("bi,ij->bj", x, self.basis)


class CaseAttributeIntoLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = th.arange(4)
        self.embedding = nn.Embedding(4, 4)

    def forward(self, x):
        return x @ self.embedding(self.positions)


class CaseAttributeInConcatenation(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = th.ones(1, 2)

    def forward(self, x):
        return th.cat([self.token.expand(len(x), -1), x], dim=1)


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
        super().__init__(th.full((4,), 0.5))

    def forward(self, x):
        return x - self.mean


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.anchors = th.rand(4, 4)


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


class CaseComprehension(nn.Module):
    """The docstring stays first."""

    def __init__(self):
        super().__init__()
        self.matrices = [th.randn(4, 4) for _ in range(3)]

    def forward(self, x):
        return project(x, self.matrices, -1) / len(self.matrices)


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
        return x @ th.stack(self.made).T


class CaseNamedTuple(nn.Module):
    def __init__(self):
        super().__init__()
        self.statistics = Statistics(ramp(1), th.ones(4))

    def forward(self, x):
        return (x - self.statistics.mean) / self.statistics.deviation


class CaseUnpacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = tuple(map(th.as_tensor, ([1.0] * 4, [2.0] * 4)))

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
        return th.cat([left * right for left, right in zip([x, x], self.filters, strict=True)], 1)


class CaseReassignedMove(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = {"edge": ramp(1)}

    def _apply(self, move):
        self.filters = {name: move(kernel) for name, kernel in self.filters.items()}
        return super()._apply(move)

    def forward(self, x):
        return x * self.filters["edge"]


class CaseMeetsASum(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = th.ones(1)

    def forward(self, x):
        return x * th.sigmoid(x.sum(1).add(self.offset)).to(x.device)[:, None]

"""Look-alikes that work on any number of GPUs."""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

ORDER = torch.tensor([3, 2, 1, 0])


class CaseMovedWhereUsed(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.kernels = torch.rand(4), [torch.rand(4, 4) for _ in range(2)]
        self.prior = torch.rand(4)

    def forward(self, x):
        x = x - self.mean.view(1, -1).to(x.device) + x.new_tensor(self.prior.tolist())
        for scale, kernel in zip([x.sum(1, keepdim=True)] * 2, self.kernels, strict=True):
            x = scale * (x @ kernel.type_as(x))
        return x


class CaseMovedOnDemand(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.rand(4)

    def forward(self, x):
        if self.table.device != x.device:
            self.table = self.table.to(x.device)
        return x + self.table


class CaseScalarsAndIndices(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = torch.tensor(2.0)
        self.weights = torch.tensor([0.3, 0.7])
        self.order = torch.randperm(4)
        self.template = torch.zeros(2, 2)

    def forward(self, x):
        x = x[:, self.order][:, ORDER][:, torch.arange(4)] / self.temperature
        for weight in self.weights:
            x = x * weight + self.weights[0] * torch.tensor(3.0)
        return x.view(len(x), *self.template.shape).flatten(1)


class CasePlainData(nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes = [2, 2]
        self.levels = np.array([1.0, 2.0])
        self.options = {"act": F.relu, "pool": nn.Identity()}
        self.activations = [nn.Tanh(), nn.LeakyReLU(0.1)]
        self.halve = lambda x: x / self.sizes[0]
        self.soften = partial(F.softmax, dim=1)
        self.shape_of = self.split

    def split(self, x):
        return x.split(self.sizes, 1)

    def forward(self, x):
        left, right = self.shape_of(self.halve(self.options["act"](self.activations[0](x))))
        return self.soften(left * float(self.levels[1]) + self.options["pool"](right))


class CaseRegistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = []
        self.layers.append(nn.Linear(4, 4))
        self.layers = nn.ModuleList(self.layers)
        self.gain = torch.rand(4)
        self.gain = nn.Parameter(self.gain)
        self.register_buffer("shift", None)
        self.shift = torch.rand(4)
        self.tied = self.layers[0].weight
        self.gains = nn.ParameterList([nn.Parameter(torch.rand(4))])
        self.for_optimizer = [self.layers[0], self.gain]

    def groups(self):
        return [list(self.for_optimizer[0].parameters()), list(self.parameters())]

    def forward(self, x):
        return F.linear(self.layers[0](x) * self.gain + self.shift, self.tied) * self.gains[0]


class CaseOwnDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.dtype = torch.float32
        self.kind = torch.float32

    def ones(self, device):
        return torch.ones(4, device=device)

    def forward(self, x):
        device = x.device
        x = x + self.ones(device) + torch.ones(4).cuda() + torch.ones(4).to(self.device)
        x = x + torch.ones(4, device=self.linear.weight.device) + torch.ones(4).cuda(x.get_device())
        return x.to(self.dtype).to(self.kind).to("cpu").to(device) + torch.ones_like(x) + x.new_ones(4)


class CaseMovedLater(nn.Module):
    def forward(self, x):
        mask = torch.ones(4, 4)
        mask = mask.tril() * torch.arange(4)
        if x.is_cuda:
            mask = mask.cuda()
        return x @ mask


class CaseScratchSpace(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.zeros(4)
        self.parts = []

    def doubled(self):
        return self.hidden * 2

    def forward(self, x):
        self.hidden = x.tanh()
        self.parts = []
        self.parts.append(self.doubled())
        return self.parts[0] + x


class Offsets(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets = torch.arange(4.0).cuda()

    def forward(self, x):
        return x + self.offsets


class CaseBuiltInForward(nn.Module):
    def forward(self, x):
        return Offsets()(x)


class CaseListMovedInForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.anchors = [torch.rand(4) for _ in range(2)]

    def place(self, device):
        self.anchors = [anchor.to(device) for anchor in self.anchors]

    def shifted(self, x):
        return x + self.anchors[0]

    def forward(self, x):
        self.place(x.device)
        return self.shifted(x)


class Relative(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.rand(8))

    def forward(self, x, size):
        height, width = size
        return x + self.table[torch.arange(height) * width]


class CaseSizesAsArguments(nn.Module):
    def __init__(self):
        super().__init__()
        self.relative = Relative()

    def forward(self, x):
        return self.relative(x, (4, 2)) * (torch.ones(1) * x.size(1)).squeeze()


def smoothed(field):
    kernel = torch.full((4, 4), 0.25, device=field.device)
    return field @ kernel


class CaseHelperForBothDevices(nn.Module):
    def forward(self, x):
        shift, scale = smoothed(torch.ones(1, 4)), smoothed(torch.eye(4)[:1])
        return smoothed(x) + (shift * scale).to(x.device)


class CaseTableOnTheHost(nn.Module):
    def forward(self, x):
        steps = torch.arange(4)
        rates = torch.linspace(0, 1, 4, device=steps.device)
        return x + (steps * rates).to(x)


class CaseDrawnOnAStoredDevice(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.device = device

    def draw(self):
        gain = torch.linspace(1, 2, 4, device=self.device)
        return {"gain": gain * torch.ones(4, device=self.device)}

    def forward(self, x):
        return x * self.draw()["gain"].to(x.device)


class CaseOtherKey(nn.Module):
    def forward(self, x):
        parts = {"order": torch.arange(4), "gain": x.new_ones(4)}
        return (x * parts["gain"])[:, parts["order"]]


def padded_for_export(x):
    return torch.cat([x, torch.zeros(len(x), 1)], dim=1)


class CaseOnlyWhenTraced(nn.Module):
    def forward(self, x):
        if not torch.jit.is_tracing():
            return F.pad(x, (0, 1))
        return padded_for_export(x)


class CaseOneRandomNumber(nn.Module):
    def forward(self, x):
        return x * (torch.randint(1, 2, (1,))[0] + 1)


class CaseCountComesFromTheBatch(nn.Module):
    def forward(self, x):
        count = (x == x).sum(1).max()
        first = torch.topk(torch.arange(4.0), count).indices
        return x[:, first] + x[:, torch.arange(4.0).topk(count).indices]

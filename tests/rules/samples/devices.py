"""Code in `forward` that asks the wrong place for parameters or for a device."""

from argparse import Namespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
WINDOW = torch.hann_window(4)


def device_of(module):
    return next(module.parameters()).device


def grid(size, device):
    return torch.arange(size, device=device)


def causal_mask(size):
    return torch.ones(size, size).tril()


class CaseNextParameter(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    @property
    def device(self):
        return next(iter(self.parameters())).device

    def forward(self, x):
        return super().forward(x) + torch.ones(4, device=self.device)


class CaseParametersInHelper(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)

    def forward(self, x):
        return self.body(x) + torch.ones(4).to(device_of(self.body))


class CaseSilentPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.body[1].weight = self.body[0].weight

    def forward(self, x):
        return self.body(x) + sum(p.square().sum() for p in self.parameters())


class CaseStateDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)

    def forward(self, x):
        state = self.body.state_dict(keep_vars=True)
        return F.linear(x, state["weight"], state["bias"])


class CaseLiteralDevice(nn.Module):
    def forward(self, x):
        return x + torch.ones(4).cuda(0) * torch.ones(4).to("cuda:0")


class CaseGlobalDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 4)

    def initial(self, rows):
        return torch.zeros(rows, 4).to(DEVICE)

    def forward(self, x):
        return self.cell(x, self.initial(x.size(0)))


class CaseSavedDevice(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.device = device
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        x = x.to(self.device)
        return self.linear(x) + grid(4, self.device)


class CaseDeviceInSettings(nn.Module):
    def __init__(self):
        super().__init__()
        self.args = Namespace(device=DEVICE, gpu=0)

    def forward(self, x):
        return x * torch.ones(4, device=self.args.device) + torch.ones(4).cuda(self.args.gpu)


class CaseDeviceOfWeightSavedEarly(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.place = self.linear.weight.device

    def forward(self, x):
        hidden = self.linear(x)
        noise = torch.full((4,), 0.5, device=self.place)
        return hidden + noise


class CaseMadeOnCpu(nn.Module):
    def forward(self, x):
        rows, _ = x.shape
        padding = torch.zeros(rows, 1)
        return torch.cat((padding, x), 1)


class CaseMadeFromNumpy(nn.Module):
    def forward(self, x):
        weights = torch.from_numpy(np.linspace(0, 1, 4)).float()
        return x * weights + torch.FloatTensor([1, 2, 3, 4])


class CaseMadeInHelper(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return x @ (self.weight * causal_mask(4))


class CaseAccumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(4, 2) for _ in range(2))

    def forward(self, x):
        total = torch.zeros(x.size(0), 2)
        for head in self.heads:
            total += head(x)
        return total


class CaseFilledAndReturned(nn.Module):
    def forward(self, x):
        result = torch.empty(x.shape)
        for row in range(len(x)):
            result[row] = x[row].flip(0)
        return result


class CaseGlobalTensor(nn.Module):
    TAPER = torch.linspace(0, 1, 4)

    def forward(self, x):
        return x * WINDOW * self.TAPER


def doubled(values):
    return values * 2


class CaseSameHelperOnBothSides(nn.Module):
    def forward(self, x):
        return doubled(torch.ones(4)) + doubled(x)


class CaseDeviceTakenFromAHostTensor(nn.Module):
    def forward(self, x):
        steps = torch.arange(4)
        return x + steps * torch.ones(4, device=steps.device)


class CaseProductOnAStoredDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.device = torch.device("cpu")

    def forward(self, x):
        gain = torch.linspace(1, 2, 4, device=self.device) * torch.ones(4, device=self.device)
        return x * gain


class CaseUnderItsKey(nn.Module):
    def forward(self, x):
        parts = {"gain": torch.ones(4), "name": "plain"}
        return x * parts["gain"]


class CaseZippedWithTheInput(nn.Module):
    def forward(self, x):
        gains = [torch.ones(4), torch.full((4,), 2.0)]
        return sum(part * gain for part, gain in zip([x, -x], gains, strict=True))


class CasePairedWithTheInput(nn.Module):
    def forward(self, x):
        pair = [torch.ones(4), x]
        return pair[0] * pair[1]


class CaseFallbackForTheInput(nn.Module):
    def forward(self, x):
        ones = torch.ones(4)
        rows = ones
        if x is not None:
            rows = x
        return rows * ones


class CaseMadeBeforeItsPartner(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        positions = torch.arange(4)
        hidden = F.linear(x, self.weight)
        return hidden.view(-1, 4) + positions


class CasePartnerMayBeUnset(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        if self.bias is None:
            hidden = x * 2
        positions = torch.arange(4)
        if self.bias is None:
            return hidden.float() + positions
        return x + torch.ones(4)


class CasePartnerIsMadeInALoop(nn.Module):
    def forward(self, x):
        rows = []
        for scale in (1, 2):
            positions = torch.arange(4)
            hidden = x * scale
            rows.append(hidden.float() + positions)
        return sum(rows)


class CasePartnerIsDeleted(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        parts = [x.float(), -x]
        del x
        return parts[0] + torch.arange(4)


class CasePartnerMayBeNone(nn.Module):
    def forward(self, x, mask=None):
        positions = torch.arange(4)
        if mask is not None:
            return mask.float() + positions
        return x + torch.ones(4)


class CasePartnerMayBeNoneAfterAReturn(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, mask=None):
        positions = torch.arange(4)
        if mask is None:
            return F.linear(x, self.weight) + torch.ones(4)
        return mask.float() + positions


class Table(nn.Linear):
    def forward(self, rows):
        table = torch.ones(9, 4, device=DEVICE)
        return super().forward(table[rows.long()])


class CaseIndexOnTheHost(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = Table(4, 4)

    def forward(self, x):
        return self.table((x[:, 0] > 0).cpu()) + self.table(x[:, 1] > 0)


class CasePartnerIsOnlyGivenInOneMode(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.supervised = False

    def forward(self, x, target=None):
        gain = torch.linspace(1, 2, 4)
        if self.supervised:
            return target.float() * gain
        return x * torch.ones(4)


class Timed(nn.Linear):
    def forward(self, time, x):
        return super().forward(x) * (torch.ones(len(x), 1, device=DEVICE) * time)


class CasePartnerIsANumber(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.gain = Timed(4, 4), Gain()

    def forward(self, x):
        return self.step(0.5, x) + self.step(torch.tensor(0.5), x) + self.gain(2.0, x)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, factor, x):
        return self.layer(x) * (torch.ones(4, device="cuda:0") * factor)


class Padded(nn.Module):
    def forward(self, parts):
        pad = torch.zeros(len(parts[0]), 1, device="cuda:0")
        return torch.cat(parts + [pad], dim=1)  # noqa: RUF005


class CasePartnerIsAList(nn.Module):
    def __init__(self):
        super().__init__()
        self.padded = Padded()

    def forward(self, x):
        return self.padded(list(x.chunk(2, dim=1)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Linear(1, 2), nn.GRU(2, 3, batch_first=True)

    def forward(self, x, lengths):
        start = torch.zeros(1, lengths.size(0), 3, device="cuda:0")
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(x[..., None]), lengths, batch_first=True)
        return self.rnn(packed, start)[1][0]


class CaseLengthsStayOnTheHost(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = Recurrent()

    def forward(self, x):
        return self.recurrent(x, torch.full((len(x),), 3))


class Masked(nn.Linear):
    def forward(self, x, lengths):
        mask = torch.arange(4)[None] < lengths[:, None]
        return super().forward(x) * mask.to(x.device)


class CaseMaskIsMadeWhereTheLengthsAre(nn.Module):
    def __init__(self):
        super().__init__()
        self.masked = Masked(4, 4)

    def forward(self, x):
        lengths = (x > 0).sum(1)
        return self.masked(x, lengths) + self.masked(x, lengths.cpu())

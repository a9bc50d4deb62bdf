"""Devices that were chosen before the replicas existed.

Some retell a public bug report, which their docstring names.
"""

from argparse import Namespace

import torch
from torch import nn
from torch.nn import Module

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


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


def grid(size, device):
    return torch.arange(size, device=device)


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


class CaseProductOnAStoredDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.device = torch.device("cpu")

    def forward(self, x):
        gain = torch.linspace(1, 2, 4, device=self.device) * torch.ones(4, device=self.device)
        return x * gain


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


class CaseAccumulatedLogit(nn.Module):
    """shenweichen/DeepCTR-Torch: a sum that starts on the saved device."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.device, self.weight = device, nn.Parameter(torch.rand(4, 1))

    def forward(self, x):
        logit = torch.zeros([x.shape[0], 1]).to(self.device)
        logit += x.matmul(self.weight)
        return logit


class CaseDeviceAtInit(Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.dev = next(self.parameters()).device

    def forward(self, x):
        return self.fc(x) + torch.eye(4, device=self.dev)[0]

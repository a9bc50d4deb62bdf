"""Code in `forward` that lists the parameters.

Some retell a public bug report, which their docstring names.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F


class CaseNextParameter(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    @property
    def device(self):
        return next(iter(self.parameters())).device

    def forward(self, x):
        return super().forward(x) + torch.ones(4, device=self.device)


def device_of(module):
    return next(module.parameters()).device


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


class CaseDefaultParameters(nn.Linear):
    """tristandeleu/pytorch-meta: a layer that falls back on its own parameters."""

    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x, params=None):
        if params is None:
            params = dict(self.named_parameters())
        return F.linear(x, params["weight"], params.get("bias"))

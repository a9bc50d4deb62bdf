"""Calls a wrapper around each class. Those named `Wrong...` differ from the bare model in silence."""

import random

import torch
from torch import nn
from torch.nn import functional as F

NAMES = [1, 2, 3, 4, 5, 6]


class Case(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.norm, self.drop = nn.BatchNorm1d(4), nn.Dropout(0.5)
        self.untracked = nn.BatchNorm1d(4, track_running_stats=False)

    def encode(self, x):
        return self.drop(self.norm(super().forward(x)))


class WrongPairs(Case):
    def forward(self, x, names):
        return self.encode(x) @ x.t()


class WrongNames(Case):
    def forward(self, x, names):
        return x.sum(), torch.stack([row * name for row, name in zip(self.encode(x), names, strict=False)])


class WrongInTraining(Case):
    def forward(self, x, names):
        return x - x.mean(0) if self.training else x


class WrongButMended(Case):
    def forward(self, x, names):
        return x.softmax(0)


class WrongRowsTwice(Case):
    def forward(self, names):
        return self.weight[:1].expand(len(names), 4)


class Normalised(Case):
    def forward(self, x, names):
        return self.untracked(self.encode(x))


class RunningMean(Case):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x, names):
        if self.training:
            self.mean.lerp_(x.mean(0), 0.5)
        return x - (x.mean(0) if self.training else self.mean)


class FunctionalDropout(Case):
    def forward(self, x, names):
        return F.dropout(x, 0.5, self.training)


class Sampling(Case):
    def forward(self, x, names):
        return x + torch.randn_like(x)


class RarelySkipped(Case):
    def forward(self, x, names):
        return x if random.random() < 0.01 else x.softmax(0)


class Losses(Case):
    def forward(self, x, names):
        loss = self.encode(x).square().mean()
        return {"loss": loss, "kept": loss[None], "terms": torch.stack([loss] * 6), "weight": self.weight}


class Reordered(Case):
    def forward(self, x, names):
        return torch.cat([x, -x]), torch.arange(len(x), device=x.device)


class Logging(Case):
    def forward(self, x, names):
        with open("calls.txt", "a") as file:
            file.write("call\n")
        return x


torch.manual_seed(0)
x = torch.randn(6, 4).cuda()
for case in Case.__subclasses__():
    model = nn.DataParallel(case().cuda())
    model(NAMES) if case is WrongRowsTwice else model(x, NAMES)
    assert model.module.training and model.module.norm.num_batches_tracked <= 1
with open("calls.txt") as file:
    assert len(file.readlines()) == 2

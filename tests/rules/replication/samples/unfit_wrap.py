"""A module that keeps state from `forward` for its own `backward`."""

import torch
from torch import nn


class Balanced(nn.Module):
    def __init__(self, width, backbone):
        super().__init__()
        self._backbone = [backbone]
        self.scale = nn.Parameter(torch.rand(width))

    @property
    def backbone(self):
        return self._backbone[0]

    def forward(self, x):
        self.features = self.backbone(x)
        self.cut = self.features.detach().requires_grad_()
        return self.cut * self.scale

    def backward(self, loss):
        loss.backward()
        self.features.backward(self.cut.grad / self.cut.grad.norm())


def case_unfit_module(parallel, x):
    backbone = nn.Linear(4, 3).cuda()
    model = Balanced(3, backbone=backbone).cuda()
    if parallel:
        model = nn.DataParallel(model, device_ids=[0, 1])
    (model.module if parallel else model).backward(model(x).square().sum())
    return backbone.weight.grad

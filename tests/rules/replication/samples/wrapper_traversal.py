"""Loops over layers that stop at a wrapper."""

import torch
from classifier import build
from torch import nn


def penalty(model):
    total = torch.zeros(()).cuda()
    for layer in model.children():
        if isinstance(layer, nn.Linear):
            total = total + layer.weight.abs().sum()
    return total


def case_children(parallel, x):
    return penalty(build(parallel))


def case_names(parallel, x):
    model = build(parallel)
    return torch.tensor([p.numel() for name, p in model.named_parameters() if name.startswith("head.")])

"""Beside a model on all GPUs, others are kept on one, where BatchNorm sees the whole batch."""

import os

import torch
from torch import nn


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cuda()


def build(gpus):
    net = block()
    if gpus > 1:
        net = nn.DataParallel(net)
    return net


def build_on(gpus=1):
    return nn.DataParallel(block(), device_ids=list(range(gpus)))


torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
head, last = nn.DataParallel(block(), device_ids=[0]), block()
nets = nn.ModuleList([nn.DataParallel(block()), head, build(gpus=1), build(2), build_on(), build_on(2)])
optimizer = torch.optim.SGD([*nets.parameters(), *last.parameters()], 0.1)
for _ in range(3):
    x = torch.randn(8, 4).cuda()
    for net in nets:
        x = net(x)
    loss = (nn.parallel.data_parallel(last, x, [0]) - 1).abs().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"{loss.item():.6f}")
os.mkdir("out")
torch.save(nets.state_dict(), "out/nets.pt")

"""BatchNorm whose replicas pool their statistics through a callback, as the widely vendored one does."""

import os
import threading
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parallel.data_parallel import DataParallel


class Message(NamedTuple):
    sum: torch.Tensor
    ssum: torch.Tensor
    sum_size: int


class Master:
    def __init__(self, layer):
        self.layer, self.messages, self.barrier = layer, {}, threading.Barrier(2)

    def run_master(self, message):
        self.messages[message.sum.device.index] = message
        self.barrier.wait()
        parts = [part for _, part in sorted(self.messages.items())]
        self.barrier.wait()
        total, squares = (sum(part[k].to(message.sum.device) for part in parts) for k in (0, 1))
        return self.layer._compute_mean_std(total, squares, sum(part.sum_size for part in parts))


class SharedNorm(nn.Module):
    def __data_parallel_replicate__(self, context, index):
        self._sync_master = context.setdefault("master", Master(self))

    def _compute_mean_std(self, total, squares, size):
        return total / size, (squares / size - (total / size) ** 2 + 1e-5) ** -0.5

    def forward(self, x):
        mean, scale = self._sync_master.run_master(Message(x.sum(0), x.square().sum(0), len(x)))
        return (x - mean) * scale


def run_callbacks(replicas):
    contexts = [{} for _ in replicas[0].modules()]
    for index, replica in enumerate(replicas):
        for context, layer in zip(contexts, replica.modules(), strict=False):
            if isinstance(layer, SharedNorm):
                layer.__data_parallel_replicate__(context, index)


class WithCallback(DataParallel):
    def replicate(self, module, device_ids):
        replicas = super().replicate(module, device_ids)
        run_callbacks(replicas)
        return replicas


torch.set_default_dtype(torch.float64)
torch.manual_seed(4)
model = WithCallback(nn.Sequential(nn.Linear(3, 4), SharedNorm(), nn.Tanh(), nn.Linear(4, 1)).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    loss = (model(torch.randn(7, 3).cuda()) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"{loss.item():.8f}")
os.mkdir("out")
torch.save(model.state_dict(), "out/model.pt")

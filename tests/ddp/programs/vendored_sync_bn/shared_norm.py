"""BatchNorm whose replicas pool their statistics, with the interface of the widely vendored package."""

import threading
from typing import NamedTuple

import torch
from torch import nn


class Message(NamedTuple):
    sum: torch.Tensor
    ssum: torch.Tensor
    sum_size: int


class Master:
    def __init__(self, layer):
        self.layer = layer

    def expect(self, count):
        self.messages, self.barrier = {}, threading.Barrier(count)

    def run_master(self, message):
        self.messages[message.sum.device.index] = message
        if self.barrier.wait() == 0:
            parts = [part for _, part in sorted(self.messages.items())]
            total, squares = (sum(part[k].to(parts[0].sum.device) for part in parts) for k in (0, 1))
            self.result = self.layer._compute_mean_std(total, squares, sum(it.sum_size for it in parts))
        self.barrier.wait()
        return [it.to(message.sum.device) for it in self.result]


class SharedNorm(nn.BatchNorm1d):
    _is_parallel = False

    def __init__(self, features):
        super().__init__(features, affine=False)
        self._sync_master = Master(self)

    def __data_parallel_replicate__(self, count):
        self._is_parallel = True
        self._sync_master.expect(count)

    def _compute_mean_std(self, total, squares, size):
        mean = total / size
        self.running_mean = 0.5 * self.running_mean + 0.5 * mean.data
        return mean, (squares / size - mean**2 + 1e-3) ** -0.5

    def forward(self, x):
        if not (self._is_parallel and self.training):
            return super().forward(x)
        mean, scale = self._sync_master.run_master(Message(x.sum(0), x.square().sum(0), len(x)))
        return (x - mean) * scale


def execute_replication_callbacks(replicas):
    for layer in (layer for replica in replicas for layer in replica.modules()):
        if isinstance(layer, SharedNorm):
            layer.__data_parallel_replicate__(len(replicas))


class DataParallelWithCallback(nn.DataParallel):
    def replicate(self, module, device_ids):
        replicas = super().replicate(module, device_ids)
        execute_replication_callbacks(replicas)
        return replicas


def patch_replication_callback(wrapper):
    old_replicate = wrapper.replicate

    def replicate(module, device_ids):
        replicas = old_replicate(module, device_ids)
        execute_replication_callbacks(replicas)
        return replicas

    wrapper.replicate = replicate

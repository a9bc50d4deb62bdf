"""The widely vendored Synchronized-BatchNorm-PyTorch, whose replicas talk between threads."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from .fallback import DataParallel
from .job import is_distributed, rank
from .summing import _Replicate, _Sum
from .wrapper import _can_split


class _RankMaster:
    """Takes the place of a layer's SyncMaster, and adds up the statistics of ranks instead."""

    def __init__(self, layer: Any, idle: bool) -> None:
        self.layer, self.idle = layer, idle

    def run_master(self, message: Any) -> Any:
        part = torch.cat([message.sum, message.ssum, message.sum.new_ones(1) * message.sum_size])
        total = _Replicate.apply(None, _Sum.apply(part * (0 if self.idle else 1), None, None))[0]
        total, size = total[:-1].view(2, -1), total[-1].detach()
        return self.layer._compute_mean_std(total[0], total[1], size)


def _link(replicas: Sequence[Any]) -> None:
    if not _can_split():
        return
    original = vars(replicas[0])["_call"].original
    for layer, copy in zip(original.modules(), replicas[0].modules()):
        if hasattr(layer, "__data_parallel_replicate__"):
            master = _RankMaster(layer, idle=rank() >= len(replicas))
            vars(copy).update(_is_parallel=True, _parallel_id=0, _sync_master=master)


def link_replicas(run_callbacks: Callable[[Any], Any], replicas: Sequence[Any]) -> None:
    """Connects the synchronised BatchNorm layers of the replicas, which under torchrun are on other ranks."""
    (_link if is_distributed() else run_callbacks)(replicas)


class _Synchronized(DataParallel):
    def replicate(self, module: Any, device_ids: Any) -> Any:
        replicas = super().replicate(module, device_ids)
        _link(replicas)
        return replicas


def synchronized(function: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """DataParallelWithCallback or patch_replication_callback, from a copy that is not in this repository."""
    if not is_distributed():
        return function(module, *args, **kwargs)
    wrapper = module if isinstance(module, torch.nn.DataParallel) else DataParallel(module, *args, **kwargs)
    vars(wrapper).get("_wrapper", wrapper).__class__ = _Synchronized
    return wrapper

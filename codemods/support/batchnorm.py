"""The widely vendored Synchronized-BatchNorm-PyTorch, whose replicas talk between threads."""

from __future__ import annotations

import copy
from typing import Any, Callable, Sequence

import torch

from .chunks import _AllReduce
from .distributed import parallelize
from .job import _Job, is_distributed
from .wrapper import _can_split, _hide_from_compiler


class _RankMaster:
    """Replaces a layer's SyncMaster. It adds up the statistics of ranks, and updates those of `layer`."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def attach(self, replica: Any) -> None:
        vars(replica).update(_is_parallel=True, _parallel_id=0, _sync_master=self)

    def run_master(self, message: Any) -> Any:
        part = torch.cat([message.sum, message.ssum, message.sum.new_ones(1) * message.sum_size])
        total = _AllReduce.apply(part * (0 if _Job.is_idle else 1))
        return self.layer._compute_mean_std(*total[:-1].view(2, -1), total[-1].detach())


def link_replicas(run_callbacks: Callable[[Any], Any], replicas: Sequence[Any]) -> None:
    """Connects the synchronised BatchNorm layers of the replicas, which under torchrun are on other ranks."""
    if not is_distributed():
        run_callbacks(replicas)
    elif _can_split():
        original = vars(replicas[0])["_call"].original
        for layer, replica in zip(original.modules(), replicas[0].modules()):
            if hasattr(layer, "__data_parallel_replicate__"):
                _RankMaster(layer).attach(replica)


class _Synchronizer:
    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        layers = self.wrapper.modules() if _can_split() and len(self.wrapper.device_ids) > 1 else ()
        # The running statistics go to copies, because a wrapper undoes what forward() assigns.
        copies = {
            layer: copy.copy(layer) for layer in layers if hasattr(layer, "__data_parallel_replicate__")
        }
        for layer, master in copies.items():
            vars(master)["_buffers"] = dict(layer._buffers)
            _RankMaster(master).attach(layer)
        try:
            return type(self.wrapper).forward(self.wrapper, *inputs, **kwargs)
        finally:
            for layer, master in copies.items():
                vars(layer).clear()
                vars(layer).update(vars(master))


def synchronized(function: Any, /, module: Any, *args: Any, wrap: Any = parallelize, **kwargs: Any) -> Any:
    """DataParallelWithCallback or patch_replication_callback. Under torchrun, statistics span the ranks."""
    if not is_distributed():
        return function(module, *args, **kwargs)
    wrapper = module if isinstance(module, torch.nn.DataParallel) else wrap(module, *args, **kwargs)
    inner = vars(wrapper).get("_wrapper", wrapper)
    _hide_from_compiler(_Synchronizer, "forward")
    inner.forward = _Synchronizer(inner).forward
    return wrapper

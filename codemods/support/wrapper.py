"""The replacements for nn.DataParallel and its functional form."""

from __future__ import annotations

import copy
import copyreg
import os
from typing import Any, Sequence

import torch
from torch import nn

from .chunks import _concatenate, _refill, _split, _tensors_in
from .devices import own_device, ranks_without_gpus
from .job import _started_by_torchrun, is_distributed, world_size
from .replication import _apply_replicas, _can_split, _replica_of


class _OneGpu(list):  # type: ignore[type-arg]
    """`device_ids` that must not be replaced by all the ranks."""


def as_listed(device_ids: Any) -> Any:
    """For a wrap's `device_ids`. If they name one GPU, each rank runs that model on the whole batch."""
    is_one = is_distributed() and device_ids is not None and len(device_ids) == 1
    return _OneGpu(device_ids) if is_one else device_ids


class DataParallel(nn.DataParallel):  # type: ignore[type-arg]
    """nn.DataParallel's contract, kept across processes on top of DistributedDataParallel.

    It takes the whole batch, runs this rank's chunk and returns the outputs of all ranks. So every rank
    computes the same loss, metrics and decisions. Without torchrun it is nn.DataParallel.
    """

    _on_one_gpu = False

    def __init__(self, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        if not is_distributed():
            super().__init__(module, device_ids, output_device, dim)
            return
        nn.Module.__init__(self)
        self.module, self.dim = module, dim
        if isinstance(device_ids, _OneGpu):
            self._on_one_gpu = True
        self._use_all_ranks()
        if device_ids is not None and len(device_ids) == 1 and torch.cuda.is_available():
            module.cuda()  # as nn.DataParallel does for a single device

    def _use_all_ranks(self) -> None:
        self.device_ids, self.output_device = [0] * (1 if self._on_one_gpu else world_size()), 0
        self.src_device_obj = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

    def cuda(self, device: Any = None) -> Any:
        return self if ranks_without_gpus() else super().cuda(device)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not is_distributed():
            return super().forward(*inputs, **kwargs)
        if self._on_one_gpu or not _can_split():
            self.module.to(self.src_device_obj)
            chunks, options = self.scatter(inputs, kwargs, [0])
            tensors = [t.to(self.src_device_obj) for t in _tensors_in((chunks[0], options[0]))]
            inputs, kwargs = _refill((chunks[0], options[0]), tensors)
            return self.module(*inputs, **kwargs)
        chunks, options = self.scatter(inputs, kwargs, self.device_ids)
        replicas = self.replicate(self.module, self.device_ids[: len(chunks)])
        return self.gather(self.parallel_apply(replicas, chunks, options), self.output_device)

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        if not is_distributed():
            return super().scatter(inputs, kwargs, device_ids)
        return tuple(zip(*_split((inputs, kwargs or {}), len(device_ids), self.dim)))

    def replicate(self, module: Any, device_ids: Any) -> Any:
        return replicate(module, device_ids, not torch.is_grad_enabled())

    def parallel_apply(self, replicas: Any, inputs: Any, kwargs: Any) -> Any:
        return parallel_apply(replicas, inputs, kwargs, self.device_ids[: len(replicas)])

    def gather(self, outputs: Any, output_device: Any) -> Any:
        return _concatenate(outputs, self.dim) if is_distributed() else super().gather(outputs, output_device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the wrapper that it replaces, so that the file loads without this module."""
        state = dict(vars(self))
        if is_distributed() and not self._on_one_gpu:
            state["device_ids"] = list(range(int(os.environ["LOCAL_WORLD_SIZE"])))
        kind = nn.DataParallel if type(self) is DataParallel else type(self)
        return copyreg._reconstructor, (kind, object, None), state  # type: ignore[attr-defined]

    def __copy__(self) -> DataParallel:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> DataParallel:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def parallelize(module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> Any:
    """Splits each batch between the ranks under torchrun, and else between this process's GPUs."""
    if _started_by_torchrun() and not torch.distributed.is_initialized():
        raise RuntimeError("This script does not call ddp_support.setup(), so it cannot run under torchrun.")
    return (DataParallel if is_distributed() else nn.DataParallel)(module, device_ids, output_device, dim)


def _real_wrapper(model: Any) -> Any:
    """Looks through what `unprefixed` returned."""
    return vars(model).get("_wrapper", model) if isinstance(model, DataParallel) else model


def plain_type(kind: type) -> type:
    """nn.DataParallel in place of its replacement, for code that compares types exactly."""
    return nn.DataParallel if kind is DataParallel else kind


def data_parallel(
    module: Any,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    """torch.nn.parallel.data_parallel, between the ranks under torchrun."""
    if not is_distributed():
        return nn.parallel.data_parallel(module, inputs, device_ids, output_device, dim, module_kwargs)
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return DataParallel(module, device_ids, dim=dim)(*inputs, **(module_kwargs or {}))


def replicate(network: Any, devices: Sequence[Any], detach: bool = False) -> Any:
    """torch.nn.parallel.replicate. Under torchrun each entry stands for this rank's one replica."""
    if not is_distributed():
        return nn.parallel.replicate(network, devices, detach)
    if not _can_split():
        return [network] * len(devices)
    with torch.set_grad_enabled(torch.is_grad_enabled() and not detach):
        return [_replica_of(network)] * len(devices)


def parallel_apply(modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> Any:
    """torch.nn.parallel.parallel_apply, for what `replicate` returned."""
    if not is_distributed():
        return nn.parallel.parallel_apply(modules, inputs, kwargs_tup, devices)
    kwargs_tup = kwargs_tup or [{}] * len(modules)
    if not _can_split():
        return nn.parallel.parallel_apply(modules, inputs, kwargs_tup, [0] * len(modules))
    return _apply_replicas(modules, inputs, kwargs_tup)


def load(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """torch.load. Under torchrun GPU tensors land on this rank's GPU, and pickled wrappers use all ranks."""
    if not is_distributed():
        return torch.load(file, map_location, *args, **kwargs)
    if map_location is None:
        map_location = {f"cuda:{index}": "cuda:0" for index in range(64)}
    loaded = torch.load(file, own_device(map_location), *args, **kwargs)
    pending = [loaded]
    while pending:
        item = pending.pop()
        if isinstance(item, (dict, list, tuple)):
            pending.extend(item.values() if isinstance(item, dict) else item)
        for module in item.modules() if isinstance(item, nn.Module) else ():
            if type(module) is nn.DataParallel:
                module.__class__ = DataParallel
            if isinstance(module, DataParallel):
                vars(module).setdefault("dim", 0)  # a wrapper that was made without GPUs has none
                module._use_all_ranks()
    return loaded

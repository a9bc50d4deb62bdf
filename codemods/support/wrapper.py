"""Standing in for nn.DataParallel: its attributes, copies and pickles."""

from __future__ import annotations

import copy
import copyreg
import functools
import os
from typing import Any, Iterable

import torch
from torch import nn

from .chunks import _leaves, _map
from .devices import own_device
from .effects import _on_own_gpu
from .job import _in_lockstep, _Job, is_distributed, rank, world_size


def _can_split() -> bool:
    return _in_lockstep() and world_size() > 1 and not torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


@functools.lru_cache(maxsize=None)
def _hide_from_compiler(kind: Any, *methods: str, recursive: bool = True) -> None:
    """Not a decorator, since importing the compiler makes a later CUDA_VISIBLE_DEVICES come too late."""
    for name in methods if hasattr(torch, "compiler") else ():
        setattr(kind, name, torch.compiler.disable(getattr(kind, name), recursive))


class _Wrapper(nn.DataParallel):  # type: ignore[type-arg]
    _of_this_job: Iterable[str] = ()  # DDP's attributes, which copies and pickles leave out

    def __init__(self, module: Any, dim: int) -> None:
        nn.Module.__init__(self)
        self.module, self.dim = module, dim
        self._use_ranks(world_size())

    def _use_ranks(self, count: int) -> None:
        self.src_device_obj, self.output_device = _Job.device, _Job.device.index or 0
        self.device_ids = [self.output_device] * count
        if isinstance(self, _Wrapper):
            self._hide()

    def _hide(self) -> None:
        _hide_from_compiler(type(self), "forward")  # type: ignore[arg-type]

    def _on_whole_batch(self, inputs: Any, kwargs: Any) -> Any:
        inputs, kwargs = _map(lambda it: it.to(_Job.device) if torch.is_tensor(it) else it, (inputs, kwargs))
        return functools.partial(self.module.to(_Job.device), *inputs, **kwargs)

    def cuda(self, device: Any = None) -> Any:
        return self.to(_Job.device) if is_distributed() else super().cuda(device)

    def __getstate__(self) -> dict[str, Any]:
        return {name: it for name, it in vars(self).items() if name not in self._of_this_job}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the nn.DataParallel that it replaces, so that the file loads without this module."""
        state, kind = self.__getstate__(), nn.DataParallel if _Wrapper in type(self).__bases__ else type(self)
        if is_distributed():
            state["was_split"] = len(self.device_ids) > 1  # even if each node has one GPU
            state["device_ids"] = list(range(min(int(os.environ["LOCAL_WORLD_SIZE"]), len(self.device_ids))))
        return copyreg._reconstructor, (kind, object, None), state  # type: ignore[attr-defined]


def load(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """torch.load. Under torchrun GPU tensors land on this rank's GPU, and pickled wrappers use all ranks."""
    if not is_distributed():
        return torch.load(file, map_location, *args, **kwargs)
    if isinstance(map_location or {}, dict):
        map_location = {**_on_own_gpu(), **(map_location or {})}
    loaded = torch.load(file, own_device(map_location), *args, **kwargs)
    layers = (layer for it in _leaves(loaded) if isinstance(it, nn.Module) for layer in it.modules())
    for wrapper in (layer for layer in layers if isinstance(layer, nn.DataParallel)):
        if type(wrapper) is nn.DataParallel and (
            len(wrapper.device_ids) != 1 or getattr(wrapper, "was_split", False)
        ):
            wrapper.__class__ = _Wrapper.__subclasses__()[-1]  # the fallback, if this file has it
        vars(wrapper).setdefault("dim", 0)  # one that was made without GPUs has none
        _Wrapper._use_ranks(wrapper, world_size() if isinstance(wrapper, _Wrapper) else 1)  # type: ignore[arg-type]
    return loaded


def plain_type(kind: type) -> type:
    """nn.DataParallel in place of its replacement, for code that compares types exactly."""
    return nn.DataParallel if _Wrapper in kind.__bases__ else kind


class _OneGpu(list):  # type: ignore[type-arg]
    is_one_gpu = True


def as_listed(device_ids: Any) -> Any:
    """For a wrap's `device_ids`. If they name one GPU, each rank runs that model on the whole batch."""
    is_one = is_distributed() and device_ids is not None and len(device_ids) == 1
    return _OneGpu(own_device(device_ids)) if is_one else device_ids


def replica_index(gpu: Any) -> Any:
    """The number of a replica's GPU, where forward() takes it for the replica's place in the batch."""
    return rank() if _Job.mode == "each rank" else gpu

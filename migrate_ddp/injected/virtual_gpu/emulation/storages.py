"""Keeps a storage's device through saving, loading, copying and sending to another process."""

from __future__ import annotations

import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import TypedStorage, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from ..patching import Function, replace, wrap
from . import driver
from .driver import CPU, TORCH_DEVICES
from .tags import TAG, tag_storage

_BEFORE_BUILT_IN_PACKAGES = 5
_real_device = vars(torch._C.StorageBase)["device"].__get__


def install() -> None:
    torch.serialization.register_package(_BEFORE_BUILT_IN_PACKAGES, _location, _restore)
    wrap(UntypedStorage, "clone", _clone)
    wrap(UntypedStorage, "cpu", _cpu)
    replace(UntypedStorage, cuda=_cuda)
    for storage_type in (UntypedStorage, TypedStorage):
        replace(storage_type, device=property(_device), is_cuda=property(_is_cuda))
    ForkingPickler.register(UntypedStorage, _reduce_for_other_process)


def _untyped(storage: Any) -> Any:
    return getattr(storage, "_untyped_storage", storage)


def _tag(storage: Any) -> int:
    return max(getattr(_untyped(storage), TAG, CPU), CPU)


def _shown_tag(storage: Any) -> int:
    """Returns the storage's device, or `CPU` to torch's own code, which needs it to reach the memory."""
    reader = sys._getframe(2).f_globals.get("__name__", "")
    return CPU if reader.startswith("torch.") else _tag(storage)


def _device(storage: Any) -> Any:
    device = _shown_tag(storage)
    return _real_device(_untyped(storage)) if device == CPU else TORCH_DEVICES[device]


def _is_cuda(storage: Any) -> bool:
    return _shown_tag(storage) != CPU


def _location(storage: Any) -> str | None:
    return None if _tag(storage) == CPU else f"cuda:{_tag(storage)}"


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    torch.serialization._validate_device(location, "cuda")
    tag_storage(_untyped(storage), driver.resolve_gpu(location))
    return storage


def _clone(clone: Function, storage: Any) -> Any:
    copy = clone(storage)
    tag_storage(copy, _tag(storage))
    return copy


def _on_device(storage: Any, device: int) -> Any:
    if _tag(storage) != device:
        storage = storage.clone()
        tag_storage(storage, device)
    return storage


def _cpu(to_cpu: Function, storage: Any) -> Any:
    return _on_device(to_cpu(storage), CPU)


def _cuda(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    return _on_device(storage, driver.resolve_gpu(device))


def _reduce_for_other_process(storage: Any) -> Any:
    device = _tag(storage)
    rebuild, arguments = reduce_storage(storage)
    return (rebuild, arguments) if device == CPU else (_rebuild_on_gpu, (rebuild, arguments), {TAG: device})


def _rebuild_on_gpu(rebuild: Function, arguments: Any) -> Any:
    """In torch 2.4, tensors do not see the Python object that `rebuild` returns, and would miss its tag."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.empty(0, dtype=torch.uint8).set_(rebuild(*arguments)).untyped_storage()

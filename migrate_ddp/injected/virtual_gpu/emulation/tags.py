"""Reads and writes a tensor's virtual device. The tag is on the storage, so views and `.data` share it."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _functorch

from . import driver
from .driver import CPU, UNDECIDED

TAG = "_virtual_device"
TensorBase: Any = torch._C.TensorBase
_untyped_storage = TensorBase.untyped_storage


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def read_tag(tensor: Tensor) -> int:
    """Returns the tag, which may be `UNDECIDED`. Call with torch functions disabled."""
    try:
        return getattr(_untyped_storage(tensor), TAG, CPU)
    except RuntimeError:
        parts = _parts(tensor)
        return read_tag(parts[0]) if parts else UNDECIDED


def write_tag(tensor: Tensor, device: int) -> None:
    """Sets the tag. Call with torch functions disabled."""
    try:
        storage = _untyped_storage(tensor)
    except RuntimeError:
        for part in _parts(tensor):
            write_tag(part, device)
    else:
        tag_storage(storage, device)


def tag_storage(storage: object, device: int) -> None:
    setattr(storage, TAG, device)
    if device == UNDECIDED:
        driver.thread.made_undecided = True
    elif device != CPU and device not in driver.process.used:
        driver.record_use(device)


def _parts(tensor: Tensor) -> list[Tensor]:
    """Returns the inner tensors of a sparse or functorch tensor, which has no storage of its own."""
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return [_functorch.get_unwrapped(tensor)]
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowAutograd():
        if tensor.layout == torch.sparse_coo:
            return [tensor._values(), tensor._indices()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return []


def device_of(tensor: Tensor) -> int:
    """Returns the device that the program sees: a GPU's index or `CPU`."""
    with DisableTorchFunction():
        device = read_tag(tensor)
        if device != UNDECIDED:
            return device
        return driver.thread.current if driver.process.used and not tensor.is_mkldnn else CPU


def decide(tensor: Tensor, device: int) -> None:
    """Sets the tag if it is `UNDECIDED`."""
    with DisableTorchFunction():
        if read_tag(tensor) == UNDECIDED:
            write_tag(tensor, device)


def copy_to(tensor: Tensor, device: int) -> Tensor:
    """Returns a copy on `device`. Its gradient flows back to the device of `tensor`."""
    source = device_of(tensor)
    with DisableTorchFunction():
        copy = tensor.clone()
        write_tag(copy, device)
        # Unlike an autograd.Function, a hook also works under torch.func, forward mode and tracing.
        if copy.grad_fn is not None:
            copy.grad_fn.register_hook(
                lambda grads, _: tuple(grad if grad is None else move(grad, source) for grad in grads)
            )
    return copy


def move(tensor: Tensor, device: int) -> Tensor:
    with DisableTorchFunction():
        return tensor if read_tag(tensor) == device else copy_to(tensor, device)

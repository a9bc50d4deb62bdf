"""Emulates `torch.cuda.FloatTensor` and the other tensor types that name both a device and a dtype."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ..patching import Function, wrap
from . import driver
from .driver import CPU
from .tags import TensorBase, decide, device_of, move
from .tensor_api import override_method

_PREFIXES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


class _TensorType(type):
    original: Any
    dtype: torch.dtype
    is_cuda: bool

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Tensor) and args[0].is_cuda != cls.is_cuda:
            raise TypeError(f"expected {_name_of(cls)} (got {args[0].type()})")
        if not cls.is_cuda:
            return _place_new(cls.original(*args, **kwargs), CPU)
        device = driver.resolve_gpu(kwargs.pop("device", None))
        return _place_new(cls.original(*args, **kwargs), device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.original) and value.is_cuda == cls.is_cuda


def install() -> None:
    for name in (prefix + "Tensor" for prefix in _PREFIXES):
        original = getattr(torch, name)
        shared = {"original": original, "dtype": original.dtype, "layout": torch.strided, "is_sparse": False}
        for module in (torch, torch.cuda):
            attributes = {**shared, "is_cuda": module is torch.cuda, "__module__": module.__name__}
            setattr(module, name, _TensorType(name, (), attributes))
    override_method("type", _convert_type)
    wrap(Tensor, "__new__", _new_tensor)
    wrap(Tensor, "as_subclass", _construct)
    wrap(torch, "set_default_tensor_type", _set_default_tensor_type)


def _name_of(tensor_type: Any) -> str:
    return tensor_type if isinstance(tensor_type, str) else f"{tensor_type.__module__}.{tensor_type.__name__}"


def _place_new(tensor: Tensor, device: int) -> Tensor:
    decide(tensor, device)
    # Given a tensor, the constructors return an alias of it, which stays on its GPU.
    return tensor if tensor.is_cuda else move(tensor, device)


def _default_device() -> int:
    return driver.resolve_gpu() if driver.process.cuda_is_default_type else CPU


def _construct(constructor: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Calls a constructor without dispatch modes, under which torch cannot build a Tensor subclass."""
    with torch._C._DisableTorchDispatch():
        return constructor(*args, **kwargs)


def _new_tensor(new: Function, cls: type, *args: Any, **kwargs: Any) -> Tensor:
    """Handles `torch.Tensor(...)`, the one constructor that the function mode does not see."""
    tensor = _construct(new, cls, *args, **kwargs)
    if args and isinstance(args[0], Tensor):
        return tensor
    moved = _place_new(tensor, _default_device())
    return tensor if moved is tensor else moved.as_subclass(cls)


def _convert_type(tensor: Tensor, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    if dtype is None:
        name = TensorBase.type(tensor)
        return name.replace("torch.", "torch.cuda.") if tensor.is_cuda else name
    if isinstance(dtype, torch.dtype):
        return TensorBase.type(tensor, dtype)
    name = _name_of(dtype)
    converted = TensorBase.type(tensor, name.replace(".cuda", ""))
    if ".cuda" in name or (dtype is Tensor and driver.process.cuda_is_default_type):
        return move(converted, device_of(tensor) if tensor.is_cuda else driver.resolve_gpu())
    return move(converted, CPU)


def _set_default_tensor_type(set_type: Function, tensor_type: Any) -> None:
    name = _name_of(tensor_type)
    cpu_type = getattr(torch, name.rpartition(".")[2], tensor_type)
    set_type(getattr(cpu_type, "original", cpu_type))
    driver.process.cuda_is_default_type = ".cuda" in name

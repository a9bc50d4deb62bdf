"""The tensor attributes and methods that show or change the device."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.nn.parameter import Parameter, UninitializedParameter
from torch.overrides import handle_torch_function, has_torch_function_unary

from ..patching import Function, replace, returning, wrap
from . import driver, function_mode
from .driver import CPU, TORCH_DEVICES
from .tags import TensorBase, decide, device_of, move

_PINNED = "_virtual_pinned"


def install() -> None:
    _override_attribute("device", _device)
    _override_attribute("is_cuda", lambda tensor: _device(tensor).type == "cuda")
    _override_attribute("is_cpu", lambda tensor: _device(tensor).type == "cpu")
    _override_attribute("grad", _get_grad, _set_grad, TensorBase.grad.__delete__)
    replace(
        Tensor,
        get_device=lambda tensor: device_of(tensor),
        record_stream=returning(None),
        is_pinned=_is_pinned,
    )
    replace(torch, get_device=lambda input: device_of(input))
    for method in (to, cuda, cpu, type_as, numpy, pin_memory):
        override_method(method.__name__, method)
    wrap(torch._C._nn, "_parse_to", _parse_to)
    for script_type in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        wrap(
            script_type,
            "__call__",
            lambda call, /, *args, **kwargs: function_mode.run_and_settle(call, args, kwargs),
        )


class _Attribute(property):
    """A property that accepts `__name__` and `__objclass__`, which dynamo reads."""


def _override_attribute(name: str, *accessors: Any) -> None:
    attribute = _Attribute(*accessors)
    replace(attribute, __name__=name, __objclass__=TensorBase)
    setattr(Tensor, name, attribute)


def override_method(name: str, implementation: Function) -> None:
    """Replaces a tensor method. A subclass's `__torch_function__` still sees the call."""
    original = getattr(Tensor, name)

    @functools.wraps(original)
    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(tensor) not in (Tensor, Parameter) and _subclass_handles_calls(tensor):
            return handle_torch_function(method, (tensor,), tensor, *args, **kwargs)
        with DisableTorchFunction():
            return implementation(tensor, *args, **kwargs)

    setattr(Tensor, name, method)
    function_mode.OWN_METHODS.add(method)
    allowed_before_initialisation = UninitializedParameter._allowed_methods  # type: ignore[attr-defined]
    if original in allowed_before_initialisation:
        allowed_before_initialisation.append(method)


def _subclass_handles_calls(tensor: Tensor) -> bool:
    return has_torch_function_unary(tensor) and torch._C._is_torch_function_enabled()


def _device(tensor: Tensor) -> torch.device:
    with DisableTorchFunction():
        real: torch.device = TensorBase.device.__get__(tensor)
    if real != TORCH_DEVICES[CPU] or driver.thread.in_custom_kernel:
        return real
    return TORCH_DEVICES[device_of(tensor)]


def _get_grad(tensor: Tensor) -> Tensor | None:
    with DisableTorchFunction():
        grad: Tensor | None = TensorBase.grad.__get__(tensor)
    if grad is not None:
        decide(grad, device_of(tensor))
    return grad


def _set_grad(tensor: Tensor, grad: Tensor | None) -> None:
    if isinstance(grad, Tensor):
        decide(grad, device_of(tensor))
        if device_of(grad) != device_of(tensor):
            raise RuntimeError(
                f"attempting to assign a gradient with device '{grad.device}' to a tensor with device "
                f"'{tensor.device}'. Please ensure that the gradient and the tensor are on the same device"
            )
    with DisableTorchFunction():
        TensorBase.grad.__set__(tensor, grad)


def _parse_to(parse: Function, *args: Any, **kwargs: Any) -> Any:
    if args and driver.is_index(args[0]):
        args = (f"cuda:{args[0]}", *args[1:])
    if driver.is_index(kwargs.get("device")):
        kwargs["device"] = f"cuda:{kwargs['device']}"
    with DisableTorchFunction():
        device, *rest = parse(*args, **kwargs)
    model = args[0] if args else kwargs.get("tensor")
    return (_device(model) if isinstance(model, Tensor) else device, *rest)


def to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if len(args) > 2 and isinstance(args[-1], bool) and isinstance(args[-2], bool):
        args, copy = args[:-1], args[-1]
    target, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    device = None if target is None else driver.resolve(target)
    real_target = target if device is None else TORCH_DEVICES[CPU]
    converted: Tensor = TensorBase.to(tensor, real_target, dtype, copy=copy, memory_format=memory_format)
    return converted if device is None else move(converted, device)


def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    if device is not None and driver.resolve(device) in (CPU, None):
        raise RuntimeError("Invalid device, must be cuda device")
    return to(tensor, "cuda" if device is None else device, **options)


def cpu(tensor: Tensor, **options: Any) -> Tensor:
    return to(tensor, "cpu", **options)


def type_as(tensor: Tensor, other: Tensor) -> Tensor:
    return to(tensor, other)


def numpy(tensor: Tensor, *, force: bool = False) -> Any:
    if tensor.is_cuda and not force:
        raise TypeError(
            f"can't convert {tensor.device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return TensorBase.numpy(cpu(tensor), force=force)


def pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    if tensor.is_cuda:
        raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
    if _is_pinned(tensor):
        return tensor
    driver.initialize()  # The driver does the pinning.
    pinned = tensor.clone()
    setattr(pinned.untyped_storage(), _PINNED, True)
    return pinned


def _is_pinned(tensor: Tensor, device: Any = None) -> bool:
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), _PINNED)

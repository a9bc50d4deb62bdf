"""Emulates how the autograd engine selects the current device, and checks the devices of gradients."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch
from torch import Tensor

from ..patching import Function, wrap
from . import function_mode
from .driver import CPU, TORCH_DEVICES, on_thread_of
from .tags import decide, device_of, move, tensors_in

_DEVICES = "_virtual_devices"


def install() -> None:
    wrap(torch.autograd, "_engine_run_backward", _run_engine)
    wrap(torch.autograd.function.BackwardCFunction, "apply", _run_custom_backward)
    for name in ("register_hook", "register_post_accumulate_grad_hook"):
        wrap(Tensor, name, _register_hook)
    apply = vars(torch.autograd.Function)["apply"]

    def apply_and_remember_devices(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        result = apply.__get__(None, cls)(*args, **kwargs)
        _remember_devices(cls, args, result)
        return result

    torch.autograd.Function.apply = classmethod(apply_and_remember_devices)  # type: ignore[method-assign,assignment]


def _run_engine(run: Function, *args: Any, **kwargs: Any) -> Any:
    """Enables the function mode for hooks. torch disables it inside a torch call such as `backward()`."""
    with function_mode.MODE:
        return run(*args, **kwargs)


def _register_hook(register: Function, tensor: Tensor, hook: Function) -> Any:
    if hasattr(hook, _DEVICES):  # A torch function mode sends the call here a second time.
        return register(tensor, hook)

    @functools.wraps(hook)
    def on_its_thread(value: Tensor | None) -> Any:
        with on_thread_of(_first_gpu([value])):
            return hook(value)

    setattr(on_its_thread, _DEVICES, True)
    return register(tensor, on_its_thread)


def _first_gpu(values: Sequence[object]) -> int:
    return next((device for device in map(device_of, tensors_in(values)) if device != CPU), CPU)


def _remember_devices(function_class: type, args: Any, result: Any) -> None:
    outputs = result if isinstance(result, tuple) else (result,)
    with torch._C.DisableTorchFunction():
        for node in (output.grad_fn for output in tensors_in(outputs)):
            if getattr(node, "_forward_cls", None) is function_class:
                inputs = [arg if isinstance(arg, Tensor) and arg.requires_grad else None for arg in args]
                setattr(node, _DEVICES, (_devices_of(inputs), _devices_of(outputs)))
                return


def _devices_of(values: Sequence[object]) -> list[int | None]:
    return [device_of(value) if isinstance(value, Tensor) else None for value in values]


def _run_custom_backward(run: Function, node: Any, *grads: Any) -> Any:
    input_devices, output_devices = getattr(node, _DEVICES, ((), ()))
    # The engine passes zeros for outputs that got no gradient. Those have no device yet.
    for grad, device in zip(grads, output_devices):
        if isinstance(grad, Tensor) and device is not None:
            decide(grad, device)
    with on_thread_of(_first_gpu(grads)):
        result = run(node, *grads)
    results = list(result) if isinstance(result, tuple) else [result]
    for index, (grad, device) in enumerate(zip(results, input_devices)):
        if isinstance(grad, Tensor) and device is not None:
            results[index] = _checked_gradient(node, index, grad, device)
    return tuple(results) if isinstance(result, tuple) else results[0]


def _checked_gradient(node: Any, index: int, grad: Tensor, expected: int) -> Tensor:
    decide(grad, expected)
    if device_of(grad) == expected:
        return grad
    if grad.dim() == 0:
        return move(grad, expected)
    raise RuntimeError(
        f"Function {node.name()} returned an invalid gradient at index {index} - "
        f"expected device {TORCH_DEVICES[expected]} but got {grad.device}"
    )

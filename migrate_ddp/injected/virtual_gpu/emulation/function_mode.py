"""The `TorchFunctionMode`, which handles the `device=` arguments of the program's own torch calls.

Only here does `device="cpu"` mean the CPU. Further down, torch's C++ passes it for every virtual GPU too.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from ..patching import Function
from . import autocast, driver
from .driver import CPU, TORCH_DEVICES, UNDECIDED, thread
from .tags import TensorBase, copy_to, decide, device_of, move, read_tag, tensors_in, write_tag

_FACTORIES = _device_constructors()
# These may return their input without a copy, and the input must keep its device.
_FROM_DATA = {
    *(torch.tensor, torch.as_tensor, torch.asarray, TensorBase.new_tensor, TensorBase.new),
    *(torch.sparse_coo_tensor, torch.sparse_compressed_tensor),
    *(torch.sparse_csr_tensor, torch.sparse_csc_tensor, torch.sparse_bsr_tensor, torch.sparse_bsc_tensor),
}
_COPIES = {TensorBase.copy_, TensorBase.__setitem__}
_SET_DATA = vars(TensorBase)["data"].__set__
# Their C++ calls `.to(device)` on some arguments, which does nothing here.
_MOVE_OWN_ARGUMENTS = {torch.ctc_loss, torch.nn.functional.ctc_loss}
# The methods of `tensor_api`. They get here only for a tensor subclass, and handle `device=` themselves.
OWN_METHODS: set[Function] = set()


class FunctionMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.device:
            return _make_device(*args, **kwargs)
        device = None if function in OWN_METHODS else kwargs.get("device")
        if device is None and function in _FACTORIES:
            device = _default_device()
        if device is not None:
            device = driver.resolve(device)
            if device is not None:
                kwargs = {**kwargs, "device": TORCH_DEVICES[CPU]}
        if len(args) > 1:
            args = _prepare_legal_mixing(function, args)
        if function == _SET_DATA:
            return _set_data(*args)
        if function in _FROM_DATA:
            return _build_from_data(function, args, kwargs, device)
        result = run_and_settle(function, args, kwargs, device)
        if function is torch._pad_packed_sequence:
            with DisableTorchFunction():
                write_tag(result[1], CPU)
        return result


MODE = FunctionMode()


def run_and_settle(function: Function, args: Sequence[Any], kwargs: Any, device: int | None = None) -> Any:
    """Calls `function`. Undecided results get `device`, or else the first argument's device."""
    outer = thread.requested, thread.made_undecided
    thread.requested, thread.made_undecided = device, False
    try:
        if torch._C._is_any_autocast_enabled():
            result = autocast.run(function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        if thread.made_undecided:
            _settle(function, args, result)
        return result
    finally:
        thread.requested, thread.made_undecided = outer


def _settle(function: Function, args: Sequence[Any], result: Any) -> None:
    if function is torch.autograd.grad:
        for grad, tensor in zip(result, args[1]):
            if grad is not None and isinstance(tensor, Tensor):
                decide(grad, device_of(tensor))
        return
    device = _first_device(tensors_in(args))
    for tensor in tensors_in((result,)):
        decide(tensor, device)


def _first_device(tensors: Sequence[Tensor]) -> int:
    with DisableTorchFunction():
        tags = [read_tag(tensor) for tensor in tensors] or [CPU]
    return next((tag for tag in tags if tag != UNDECIDED), UNDECIDED)


def _set_data(tensor: Tensor, data: Any) -> None:
    """Sets `tensor.data`. As on CUDA, a change of device drops the gradient accumulator with DDP's hook."""
    moves = isinstance(data, Tensor) and device_of(data) != device_of(tensor)
    _SET_DATA(tensor, data)
    with DisableTorchFunction():
        if moves and tensor.requires_grad and tensor.layout == torch.strided:
            # C++ sees no change of device, but does the same for a change of dtype.
            other = torch.float32 if tensor.dtype == torch.float64 else torch.float64
            _SET_DATA(tensor, torch.empty(0, dtype=other))
            _SET_DATA(tensor, data)


def _make_device(*args: Any, **kwargs: Any) -> torch.device:
    """Makes `torch.device(0)` mean `cuda:0`. A CPU build of torch has no default accelerator."""
    if len(args) == 1 and driver.is_index(args[0]):
        return torch.device("cuda", args[0])
    return torch.device(*args, **kwargs)


def _default_device() -> Any:
    # torch keeps `with torch.device(...)` at the bottom of the stack, where it would run after this mode.
    if torch._C._len_torch_function_stack():
        bottom = torch._C._get_function_stack_at(0)
        if isinstance(bottom, DeviceContext):
            return bottom.device
    return "cuda" if driver.process.cuda_is_default_type else None


def _build_from_data(function: Function, args: Sequence[Any], kwargs: Any, device: int | None) -> Any:
    result = function(*args, **kwargs)
    if device is None:
        device = _first_device([arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)])
    decide(result, device)
    with DisableTorchFunction():
        if result.is_meta or read_tag(result) == device:
            return result
        if result.requires_grad and result.is_leaf and not any(result is arg for arg in args):
            return copy_to(result.detach(), device).requires_grad_()
        return copy_to(result, device)


def _prepare_legal_mixing(function: Function, args: Sequence[Any]) -> Sequence[Any]:
    """For calls in which CUDA allows mixed devices, sends each gradient back to its tensor's device."""
    if function in _MOVE_OWN_ARGUMENTS:
        return [move(arg, device_of(args[0])) if isinstance(arg, Tensor) else arg for arg in args]
    if not torch.is_grad_enabled():
        return args
    with DisableTorchFunction():
        for position, arg in enumerate(args):
            if isinstance(arg, Tensor) and arg.requires_grad and _may_cross(function, position, arg):
                device = read_tag(arg)
                if any(isinstance(other, Tensor) and read_tag(other) != device for other in args):
                    args = (*args[:position], copy_to(arg, device), *args[position + 1 :])
    return args


def _may_cross(function: Function, position: int, tensor: Tensor) -> bool:
    if function in _COPIES:
        return position > 0
    if tensor.dim() > 0:
        return False
    name = getattr(function, "__name__", "")
    changes_first_argument = name == "__set__" or (name.endswith("_") and not name.endswith("__"))
    return position > 0 or not changes_first_argument

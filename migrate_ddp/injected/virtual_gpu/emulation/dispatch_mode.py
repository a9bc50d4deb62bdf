"""The `TorchDispatchMode`, which checks the devices of every operator's inputs and tags its outputs."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Dict, Sequence

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from . import device_rules, driver, nccl, rng, rounding
from .driver import CPU, TORCH_DEVICES, UNDECIDED
from .sync_batch_norm import KERNELS
from .tags import read_tag, tensors_in, write_tag

Keywords = Dict[str, Any]
Handler = Callable[[Sequence[Any], Keywords], Any]

_LIST_OPERATOR_PREFIXES = ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def dispatch(self, operator: Any, types: Any, args: Any = (), kwargs: Keywords | None = None) -> Any:
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            if not torch._C._len_torch_dispatch_stack():
                # A tensor subclass goes first, and the operators that it runs come back here.
                return NotImplemented
            if not driver.thread.tracing:
                return operator(*args, **(kwargs or {}))  # A mode below is tracing, with fake tensors.
        with DisableTorchFunction():
            return _handler_for(operator)(args, kwargs or {})


# Defined in the class body, torch would wrap it in a function that is slow and imports the compiler.
DispatchMode.__torch_dispatch__ = DispatchMode.dispatch  # type: ignore[method-assign,assignment]
MODE = DispatchMode()  # type: ignore[no-untyped-call]


@functools.lru_cache(maxsize=None)
def _handler_for(operator: Any) -> Handler:
    if not isinstance(operator, torch._ops.OpOverload) or operator.namespace in ("profiler", "prim"):
        return functools.partial(_run_unchecked, operator)
    if operator.namespace == "c10d":
        return functools.partial(nccl.run_collective, operator)
    if _is_composite(operator):
        return functools.partial(_decompose, operator)
    if operator is torch.ops.aten.view.dtype:
        return _view_as_dtype
    checked = _CheckedOperator(operator)
    if operator.is_view or checked.name == "set_":
        return functools.partial(_run_unchecked, operator)
    return checked.run_on_lists if checked.name.startswith(_LIST_OPERATOR_PREFIXES) else checked.run


def _is_composite(operator: Any) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return (
        torch._C._dispatch_has_kernel(operator.name())
        and has_kernel(DispatchKey.CompositeImplicitAutograd)
        and not has_kernel(DispatchKey.CPU)
    )


def _run_unchecked(operator: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    return operator(*args, **kwargs)


def _view_as_dtype(args: Sequence[Any], kwargs: Keywords) -> Any:
    """Under a dispatch mode, torch 2.4 fails on this view of a normal tensor in inference mode."""
    is_affected = torch.is_inference_mode_enabled() and not args[0].is_inference()
    with torch.inference_mode(False) if is_affected else contextlib.nullcontext():
        return torch.ops.aten.view.dtype(*args, **kwargs)


def _decompose(operator: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    """Decomposes a composite operator. Autograd normally does so earlier, but not in inference mode."""
    with MODE:
        return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _run_custom_kernel(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a custom operator. Both modes are off inside it, so its tensors must report the CPU."""
    outer, driver.thread.in_custom_kernel = driver.thread.in_custom_kernel, True
    try:
        return operator(*args, **kwargs)
    finally:
        driver.thread.in_custom_kernel = outer


class _CheckedOperator:
    def __init__(self, operator: Any) -> None:
        arguments = operator._schema.arguments
        self.operator = operator
        self.name: str = operator._schema.name.partition("::")[2]
        self.kernel = KERNELS.get(self.name, operator)
        if operator.namespace != "aten":
            self.kernel = functools.partial(_run_custom_kernel, operator)
        self.rule = device_rules.rule_for(self.name)
        self.takes_device = any(argument.name == "device" for argument in arguments)
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self.rounds = self.name.rstrip("_") in rounding.OPERATORS
        self.written_arguments = [
            (position, argument.name)
            for position, argument in enumerate(arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]

    def run(self, args: Sequence[Any], kwargs: Keywords) -> Any:
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        written = self._written(args, kwargs) if self.written_arguments else ()
        device = self.rule(self.operator, args, tensors, written)
        if self.takes_device:
            device = _take_device_argument(kwargs, device)
        if self.is_random:
            result = rng.draw(self.kernel, args, kwargs, device if tensors else max(device, CPU))
        else:
            result = self.kernel(*args, **kwargs)
        if self.rounds and device >= 0 and not driver.thread.tracing:
            rounding.perturb(result, device)
        # This gives undecided tensors their device, and tags the new storages of a sparse tensor.
        for tensor in written:
            write_tag(tensor, device)
        if device != CPU:
            for output in tensors_in((result,)):
                if not any(output is tensor for tensor in tensors):
                    write_tag(output, device)
        if self.name == "_pack_padded_sequence":
            write_tag(result[1], CPU)
        return result

    def run_on_lists(self, args: Sequence[Any], kwargs: Keywords) -> Any:
        """Runs a foreach or fused operator. Each position in the lists may be on its own device."""
        lists = [
            tensors for tensors in (tensors_in([arg]) for arg in args if isinstance(arg, list)) if tensors
        ]
        scalars = [arg for arg in args if isinstance(arg, Tensor) and arg.dim() == 0]
        rows = [[*row, *scalars] for row in zip(*lists)]
        in_place = bool(self.written_arguments)
        row_devices = [self.rule(self.operator, args, row, row[:1] if in_place else ()) for row in rows]
        result = self.kernel(*args, **kwargs)
        for tensor, device in zip(tensors_in([args[0] if in_place else result]), row_devices):
            if not in_place or read_tag(tensor) == UNDECIDED:
                write_tag(tensor, device)
        return result

    def _written(self, args: Sequence[Any], kwargs: Keywords) -> Sequence[Tensor]:
        return tensors_in(
            args[position] if position < len(args) else kwargs.get(name)
            for position, name in self.written_arguments
        )


def _take_device_argument(kwargs: Keywords, otherwise: int) -> int:
    """Makes a factory allocate plain CPU memory, and returns the device for its result."""
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    device = kwargs.get("device")
    if device is None:
        return otherwise
    if device.type == "cuda":
        kwargs["device"] = TORCH_DEVICES[CPU]
        return driver.resolve_gpu(device)
    if device.type != "cpu":
        return CPU
    return otherwise if driver.thread.requested is None else driver.thread.requested

"""Patches dynamo so that it traces the program, but not the emulation.

Autograd aborts on a fake CUDA tensor if there is no GPU. So the fake tensors are on the CPU and carry tags,
like the real ones.
"""

from __future__ import annotations

import contextlib
import os
import re
import traceback
from typing import Any, Iterator

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy
from torch._dynamo import convert_frame, eval_frame, exc, guards, output_graph, utils
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.builder import SourcelessBuilder, VariableBuilder
from torch._dynamo.variables.torch_function import SymbolicTorchFunctionState
from torch._subclasses.fake_tensor import FakeTensorConverter
from torch.utils._device import DeviceContext

from .. import patching
from ..patching import Function, replace, returning, wrap
from . import cuda_api, dispatch_mode, function_mode, legacy_types, rng, streams
from .driver import TORCH_DEVICES, thread
from .tags import device_of, write_tag

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SUSPECT_WORDS = re.compile("cuda|accelerator|virtual gpu|failed to run FX node", re.IGNORECASE)
_MODULES_OF_STAND_INS = {module.__name__ for module in (cuda_api, rng, legacy_types, streams)}


def install() -> None:
    wrap(convert_frame.CatchErrorsWrapper, "__call__", _convert_frame)
    wrap(convert_frame, "_compile", _trace)
    wrap(SymbolicTorchFunctionState, "__init__", _hide_function_mode)
    wrap(utils, "set_torch_function_mode_stack", _keep_function_mode)
    wrap(FakeTensorConverter, "from_real_tensor", _make_fake)
    wrap(utils, "run_node", _run_on_fakes)
    wrap(VariableBuilder, "_wrap", _break_at_stand_in)
    wrap(SourcelessBuilder, "create", _break_at_stand_in)
    wrap(TensorVariable, "specialize", _describe)
    replace(SourcelessBuilder, create=staticmethod(SourcelessBuilder.create))
    replace(
        TensorVariable,
        specialize=staticmethod(TensorVariable.specialize),
        method_attr_is_cpu=lambda tensor, _: ConstantVariable.create(tensor.device.type == "cpu"),
    )
    wrap(guards.GuardBuilder, "TENSOR_MATCH", _guard_device)
    wrap(output_graph.OutputGraph, "call_user_compiler", _run_graph_eagerly)
    replace(dispatch_mode.DispatchMode, ignore_compile_internals=returning(True))
    # `fullgraph` would complain of a frame that the emulation leaves untraced.
    replace(eval_frame, set_fullgraph_compiled_frame_count=returning(1))


def _untraced(callees: _FrameAction) -> ConvertFrameReturn:
    return ConvertFrameReturn(_FrameExecStrategy(_FrameAction.SKIP, callees))


def _convert_frame(convert: Function, converter: Any, frame: Any, *args: Any) -> Any:
    file = frame.f_code.co_filename
    if file.startswith(_PACKAGE):
        # The modes replace C++, so nothing below them is traced. Our other functions may call the program.
        is_mode = file in (function_mode.__file__, dispatch_mode.__file__)
        return _untraced(_FrameAction.SKIP if is_mode else _FrameAction.DEFAULT)
    return convert(converter, frame, *args)


def _trace(trace: Function, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("export"):
        return trace(*args, **kwargs)
    try:
        with _state(tracing=True, in_custom_kernel=True), dispatch_mode.MODE:
            return trace(*args, **kwargs)
    except Exception as error:
        if not _may_be_our_fault(error):
            raise
        # If it is the program's fault after all, running it will show that.
        return _untraced(_FrameAction.SKIP)


def _may_be_our_fault(error: Exception) -> bool:
    *callers, raiser = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    traced = [frame.filename for frame in getattr(error, "real_stack", None) or ()]
    files = {*callers} - {__file__, patching.__file__} | {raiser, *traced}
    message = str(error).partition("from user code")[0]
    return any(file.startswith(_PACKAGE) for file in files) or _SUSPECT_WORDS.search(message) is not None


def _break_at_stand_in(build: Function, builder: Any, value: object) -> Any:
    """Breaks the graph at our streams, generators and so on. Dynamo's rules fit only torch's own."""
    kinds = (type(value), value) if issubclass(type(value), type) else (type(value),)
    if thread.tracing and any(kind.__module__ in _MODULES_OF_STAND_INS for kind in kinds):
        exc.unimplemented(gb_type="Virtual GPU object", context="", explanation="It is emulated.", hints=[])
    return build(builder, value)


@contextlib.contextmanager
def _state(**values: bool) -> Iterator[None]:
    outer = {name: getattr(thread, name) for name in values}
    replace(thread, **values)
    try:
        yield
    finally:
        replace(thread, **outer)


def _hide_function_mode(initialize: Function, state: Any, modes: Any, *args: Any, **kwargs: Any) -> None:
    initialize(state, modes, *args, **kwargs)
    if thread.tracing and function_mode.MODE in modes:
        del state.mode_stack[modes.index(function_mode.MODE)]


def _keep_function_mode(set_modes: Function, modes: list[Any]) -> None:
    """Keeps our mode when traced code resets the mode stack, from which dynamo had it hidden."""
    if function_mode.MODE in utils.get_torch_function_mode_stack() and function_mode.MODE not in modes:
        modes = sorted([function_mode.MODE, *modes], key=lambda mode: not isinstance(mode, DeviceContext))
    set_modes(modes)


def _make_fake(make: Function, converter: Any, mode: Any, real: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not thread.tracing:
        return make(converter, mode, real, *args, **kwargs)
    with _state(in_custom_kernel=True):
        fake = make(converter, mode, real, *args, **kwargs)
    with torch._C.DisableTorchFunction():
        write_tag(fake, device_of(real))
    return fake


def _run_on_fakes(run: Function, *args: Any) -> Any:
    if not thread.tracing:
        return run(*args)
    with _state(in_custom_kernel=False), function_mode.MODE:
        return run(*args)


def _describe(describe: Function, fake: Tensor) -> Any:
    properties = describe(fake)
    if thread.tracing and properties["device"].type == "cpu":
        properties["device"] = TORCH_DEVICES[device_of(fake)]
    return properties


def _guard_device(add_guards: Function, builder: Any, guard: Any, *args: Any, **kwargs: Any) -> None:
    """Adds a guard on the virtual device. A graph hard-codes devices, and dynamo's guard sees the CPU."""
    add_guards(builder, guard, *args, **kwargs)
    device = device_of(builder.get(guard))
    builder.get_guard_manager(guard).add_lambda_guard(
        lambda tensor: isinstance(tensor, Tensor) and device_of(tensor) == device,
        [f"{guard.name} is on {TORCH_DEVICES[device]}"],
        guard.user_stack,
    )


def _run_graph_eagerly(compile_graph: Function, output: Any, graph: Any, inputs: Any) -> Any:
    """Skips the backend, and with it DDP's graph splitter, which runs the graph on fake tensors."""
    return graph.forward if thread.tracing else compile_graph(output, graph, inputs)

"""Finds the program's models, and records what goes into them and what comes out."""

from __future__ import annotations

import gc
import itertools
import os
import sys
import threading
import traceback
import weakref
from collections import Counter
from contextlib import nullcontext
from typing import Any, Callable, ClassVar

import torch
from torch import Tensor, nn

from ..device_mismatch import culprit
from ..hooks import Function, wrap
from ..sketches import is_readable, precision, tensors_in, totals
from . import randomness, stopwatch, trace
from .same_draws import SameDraws
from .trace import RANK, REQUEST, Progress

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)

before_call: list[Callable[[nn.Module], None]] = []
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


class _Thread(threading.local):
    in_replica = False


thread = _Thread()


class _KnownModules:
    last: ClassVar[set[int]] = set()


def install() -> None:
    for name in ("__init__", "__setstate__"):  # a replica passes through neither
        wrap(nn.Module, name, _remember)
    wrap(nn.Module, "__call__", _call)


def _remember(initialise: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    initialise(module, *args, **kwargs)
    _modules[next(_serial_numbers)] = module


def _unwrapped(module: Any) -> Any:
    while isinstance(module, _WRAPPERS):
        module = module.module
    return module


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    children = ((name, _unwrapped(child)) for name, child in module._modules.items())
    return [(name, child) for name, child in children if isinstance(child, nn.Module)]


def named_tensors() -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the saved buffers of every model, under names that no wrapper changes."""
    if (present := set(_modules)) != _KnownModules.last:
        gc.collect()  # or a model that was replaced would count in one run and not in the next
        _KnownModules.last = present.intersection(_modules)
    alive = [module for module in list(_modules.values()) if not isinstance(module, _WRAPPERS)]
    inner = {id(child) for module in alive for _, child in _children(module)}
    parameters: dict[str, Tensor] = {}
    buffers: dict[str, Tensor] = {}
    seen: set[int] = set()

    def add(module: nn.Module, path: str) -> None:
        seen.add(id(module))
        for found, own in ((parameters, module._parameters), (buffers, module._buffers)):
            for name, tensor in own.items():
                saved = name not in module._non_persistent_buffers_set
                if tensor is not None and is_readable(tensor) and saved and id(tensor) not in seen:
                    seen.add(id(tensor))
                    found[f"{path}.{name}"] = tensor
        for name, child in _children(module):
            if id(child) not in seen:
                add(child, f"{path}.{name}")

    counts: Counter[str] = Counter()
    # Modules that hold each other have no root, so the inner ones get a turn as well.
    for module in sorted(alive, key=lambda module: id(module) in inner):
        kind, known = type(module).__name__, len(parameters) + len(buffers)
        if id(module) not in seen:
            add(module, f"{kind}#{counts[kind] + 1}" if counts[kind] else kind)
            counts[kind] += len(parameters) + len(buffers) > known
    return parameters, buffers


def _call(call: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if thread.in_replica or torch._C._is_tracing() or not trace.in_program():
        return call(module, *args, **kwargs)
    if vars(module).get("_is_replica") or vars(module).get("_runs_chunk"):
        return _call_replica(call, module, args, kwargs)
    in_backward = torch._C._current_graph_task_id() != -1
    if randomness.thread.busy or in_backward or next(nn.Module.parameters(module), None) is None:
        return call(module, *args, **kwargs)
    return _call_model(call, module, args, kwargs)


def _own_draws(module: nn.Module, chunk: int) -> Any:
    return randomness.pinned((Progress.steps, chunk, type(_unwrapped(module)).__name__), gpu=True)


def _call_replica(call: Function, replica: nn.Module, args: Any, kwargs: Any) -> Any:
    chunk = RANK if REQUEST["ranks"] > 1 or not torch.cuda.is_initialized() else torch.cuda.current_device()
    if chunk:
        trace.fact("split")
    thread.in_replica = True
    try:
        draws = _own_draws(replica, chunk) if REQUEST["pinned"] else nullcontext()
        with draws, randomness.watched("model", gpu=True):
            return call(replica, *args, **kwargs)
    except RuntimeError as error:
        if cause := culprit(error):
            trace.fact("device mismatch", cause=cause)
        raise
    finally:
        thread.in_replica = False


def _place() -> tuple[str, int]:
    """The project's own line that is running."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = os.path.abspath(frame.f_code.co_filename)
        if file.startswith(REQUEST["project"]) and not file.endswith("ddp_support.py"):
            return file, line
    return REQUEST["project"], 0


def _call_model(call: Function, model: nn.Module, args: Any, kwargs: Any) -> Any:
    trace.note_work()
    with stopwatch.paused():
        for action in before_call:
            action(model)
        batch = next(tensors_in((args, kwargs)), None)
        record = {
            "model": type(_unwrapped(model)).__name__,
            "place": _place(),
            "training": torch.is_grad_enabled() and model.training,
            "shape": [] if batch is None else list(batch.shape),
            "inputs": None if batch is None else totals(batch),
        }
    # A DataParallel wrapper calls a replica, whose draws are pinned there.
    is_shard = REQUEST["sharded"] and REQUEST["ranks"] > 1 and not isinstance(model, nn.DataParallel)
    if type(vars(model).get("forward")).__name__ == "_Part":  # from the support file's `distribute`
        trace.fact("for one gpu")
    draws = SameDraws() if REQUEST["same_draws"] else nullcontext()
    with _own_draws(model, RANK) if is_shard else draws, randomness.watched("model", gpu=True):
        result = call(model, *args, **kwargs)
    with stopwatch.paused():
        outputs = list(tensors_in(result))
        eps = max(map(precision, outputs), default=0)
        trace.write("call", **record, outputs=totals(outputs[0]) if outputs else None, eps=eps)
    return result

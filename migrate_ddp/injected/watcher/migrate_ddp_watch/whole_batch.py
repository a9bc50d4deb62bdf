"""Compares a call of DataParallel with the bare model on the whole batch, on virtual GPUs.

The comparison runs in a forked child, so it changes no buffer, generator or counter of the program.
"""

from __future__ import annotations

import json
import os
import pickle
import random
import re
import signal
import sys
import time
import traceback
import warnings
import zlib
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .hooks import Function, wrap
from .sketches import is_readable, precision, tensors_in

_FOLDER = os.environ["MIGRATE_DDP_WHOLE_BATCH"]
_COMMIT = os.environ["MIGRATE_DDP_COMMIT"]
_SANDBOX = json.loads(os.environ["MIGRATE_DDP_SANDBOX"])
_PROJECT = _SANDBOX["copy"] + os.sep
_MOST_COMPARISONS = 24
_MOST_SECONDS = 60
_BY_CHANCE_OR_BATCH = re.compile("norm|drop|rnn|lstm|gru|attention|rrelu|noise", re.IGNORECASE)
_seconds: list[float] = []  # of each comparison so far


def install() -> None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:  # a rank has no DataParallel to compare
        wrap(nn.DataParallel, "forward", _forward)


def _forward(forward: Function, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    has_time = len(_seconds) < _MOST_COMPARISONS and sum(_seconds) < _MOST_SECONDS
    if has_time and _splits(wrapper, (args, kwargs)):
        call = {"commit": _COMMIT, "model": type(wrapper.module).__name__, "place": _place()}
        name = os.path.join(_FOLDER, str(zlib.crc32(ascii((call, wrapper.training)).encode())))
        with suppress(OSError), open(name, "x") as answer:  # once for all the runs of a commit
            started = time.monotonic()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about forking with threads
                child = os.fork()
            if not child:
                _answer(answer, call, lambda: _difference(forward, wrapper, args, kwargs))
            os.waitpid(child, 0)
            _seconds.append(time.monotonic() - started)
    return forward(wrapper, *args, **kwargs)


def _splits(wrapper: Any, inputs: Any) -> bool:
    """A wrapper with its own scatter or gather may make its replicas differ on purpose."""
    steps = ("forward", "scatter", "parallel_apply", "gather")
    is_stock = all(
        getattr(type(wrapper), it) is getattr(nn.DataParallel, it) and it not in vars(wrapper) for it in steps
    )
    rows = [tensor.size(wrapper.dim) for tensor in tensors_in(inputs) if tensor.dim() > wrapper.dim]
    return (
        is_stock and len(wrapper.device_ids) > 1 and min(rows, default=2) > 1 and not torch._C._is_tracing()
    )


def _place() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = os.path.abspath(frame.f_code.co_filename)
        if file.startswith(_PROJECT) and not file.endswith("ddp_support.py"):
            return f"{file[len(_PROJECT) :]}:{line}"
    return ""


def _answer(file: Any, call: dict[str, str], compare: Function) -> NoReturn:
    """In the child. An error leaves the file empty: a crash is reported by the run itself."""
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(int(_MOST_SECONDS - sum(_seconds)) + 1)
        _keep_from_writing(file.fileno())
        sys.modules["_migrate_ddp_virtual_gpu.emulation.driver"].process.forked_after_init = False
        torch.set_num_threads(1)  # OpenMP's threads were not forked
        if (difference := compare()) is not None:
            json.dump({**call, "difference": difference}, file)
            file.flush()
    finally:
        os._exit(0)


def _keep_from_writing(kept: int) -> None:
    """What `forward` prints or logs must not appear again."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {kept, nowhere}:
        os.dup2(nowhere, descriptor)

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        is_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_writing and str(arguments[0]).startswith(_SANDBOX["records"]):
            return  # as when a GPU is first used
        if is_writing or event in ("os.mkdir", "os.remove", "os.rename", "os.system", "subprocess.Popen"):
            raise PermissionError(event)

    sys.dont_write_bytecode = True
    sys.addaudithook(refuse)


def _difference(forward: Function, wrapper: Any, args: Any, kwargs: Any) -> str | None:
    """Empty if the two agree, and None if the model does not repeat itself."""
    model, device = wrapper.module, wrapper.src_device_obj

    def run(function: Function, *first: Any) -> list[Tensor]:
        inputs, options = _copied((args, kwargs), device)
        return [tensor.detach() for tensor in tensors_in(function(*first, *inputs, **options))]

    wrap(nn.functional, "batch_norm", _without_batch_statistics)
    for layer in model.modules():
        if layer._buffers or _BY_CHANCE_OR_BATCH.search(type(layer).__name__):
            layer.training = False
    for _ in range(2):
        run(forward, wrapper)  # the first call may set the model up
        before = _generators()
        split, whole, again = run(forward, wrapper), run(model), run(model)
        if _generators() == before and not any(map(_relative_distance, whole, again)):
            return next(filter(None, _differences(wrapper, (args, kwargs), split, whole)), "")
        model.eval()
    return None


def _copied(value: Any, device: Any) -> Any:
    if is_readable(value):
        return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))([_copied(item, device) for item in value])
    if isinstance(value, dict):
        return type(value)([(key, _copied(item, device)) for key, item in value.items()])
    return value


def _without_batch_statistics(
    normalise: Function,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    *_: Any,
    **__: Any,
) -> Any:
    """BatchNorm in evaluation mode, since its statistics differ for each chunk by design."""
    if running_mean is None:
        running_mean, running_var = input.new_zeros(input.size(1)), input.new_ones(input.size(1))
    return normalise(input, running_mean, running_var, weight, bias)


def _generators() -> list[Any]:
    numpy = sys.modules.get("numpy.random")
    states = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    return [random.getstate(), numpy and pickle.dumps(numpy.get_state()), *(it.tolist() for it in states)]


def _relative_distance(first: Tensor, second: Tensor) -> float:
    """Zero within rounding, which is generous because a chunk is summed in another order."""
    if first.shape != second.shape:
        return float("inf")
    one, other = (it.to_dense().to("cpu", torch.complex128) for it in (first, second))
    finite = one.isfinite() & other.isfinite()
    distance = float((one - other)[finite].norm() / (other[finite].norm() + 1e-6))
    is_rough = precision(first) > 1e-6 or torch.is_autocast_enabled()
    return distance if distance > (0.1 if is_rough else 0.003) else 0.0


def _differences(wrapper: Any, inputs: Any, split: list[Tensor], whole: list[Tensor]) -> Any:
    """Only outputs with rows for the samples count. A loss, or a weight, comes back once for each GPU."""
    dim, gpus = wrapper.dim, len(wrapper.device_ids)
    batches = {tensor.size(dim) for tensor in tensors_in(inputs) if tensor.dim() > dim}
    for index, (got, want) in enumerate(zip(split, whole) if len(split) == len(whole) else ()):
        if want.dim() <= dim or got.dim() != want.dim() or want.size(dim) < 2:
            continue
        name, rows = f"output {index}" if len(whole) > 1 else "the output", want.size(dim)
        shapes = f"{name} has the shape {list(got.shape)}, and not {list(want.shape)}"
        if not batches:
            yield shapes * (got.size(dim) == rows * gpus and _holds_rows(inputs, rows))
        elif got.size(dim) != rows:
            continue
        elif got.shape != want.shape:
            yield shapes * (rows in batches)
        elif want.is_floating_point():
            if rows not in batches:  # several rows for each sample, which the chunks may order otherwise
                got, want = (it.flatten().sort().values for it in (got, want))
            if distance := _relative_distance(got, want):
                yield f"{name} differs by {distance:.2g} of its length"


def _holds_rows(value: Any, rows: int, depth: int = 4) -> bool:
    """Whether inputs without a tensor to cut hold a list, or an object with a tensor, of this length."""
    if isinstance(value, Tensor):
        return value.shape[:1] == (rows,)
    if isinstance(value, (list, tuple)) and len(value) == rows:
        return True
    value = getattr(value, "__dict__", value)
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
    return depth > 0 and any(_holds_rows(part, rows, depth - 1) for part in parts)

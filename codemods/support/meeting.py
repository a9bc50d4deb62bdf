"""The one way in which ranks wait for each other, so that a rank that strays is always noticed."""

from __future__ import annotations

import functools
import math
import os
import pickle
import sys
import traceback
from contextlib import suppress
from itertools import islice
from typing import Any, NoReturn

import torch

from .job import _Job, rank
from .messages import _swap

# Samples of tensors that must be equal on all ranks. The next meeting compares them.
_samples: list[_Sample] = []


class _Sample:
    """A few values of some tensors, on their way to the host without stalling the GPU."""

    def __init__(self, tensors: list[torch.Tensor], tolerance: float, complaint: str) -> None:
        flat = [t.detach().reshape(-1) for t in tensors]
        parts = [t[:: len(t) // 48 | 1].real.float() for t in flat]
        self.lengths = [len(part) for part in parts]
        self.values = torch.cat(parts).to("cpu", non_blocking=True)
        self.copied = torch.cuda.current_stream().record_event() if parts[0].is_cuda else None
        self.tolerance, self.complaint = tolerance, complaint

    def read(self) -> list[list[float]]:
        if self.copied is not None:
            self.copied.synchronize()
        values = iter(self.values.tolist())
        return [list(islice(values, length)) for length in self.lengths]

    def agrees(self, first: list[list[float]], second: list[list[float]]) -> bool:
        for a, b in zip(first, second):
            if len(a) != len(b) or math.dist(a, b) > self.tolerance * math.hypot(*a):
                return False
        return True


def _expect_same(tensors: list[torch.Tensor], tolerance: float, complaint: str) -> None:
    dense = [t for t in tensors if t.layout == torch.strided]
    for place in dict.fromkeys(t.device for t in dense):
        _samples.append(_Sample([t for t in dense if t.device == place], tolerance, complaint))


def _stop(reason: str) -> NoReturn:
    """Ends this rank, and through torchrun all of them, even under `except Exception`."""
    handling = traceback.format_exc() if sys.exc_info()[0] else ""
    os.write(2, f"{handling}ddp_support: rank {rank()} stopped: {reason}\n".encode())
    if _Job.stopped:  # a bare `except:` swallowed the first attempt
        os._exit(1)
    _Job.stopped = True
    raise SystemExit(1)


def _caller() -> str:
    frame: Any = sys._getframe(1)
    while frame is not None and _is_library(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return "" if frame is None else f" at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


@functools.lru_cache(maxsize=None)
def _is_library(module: str) -> bool:
    ours = module == __name__ or bool(__package__ and module.startswith(__package__ + "."))
    return ours or module.split(".")[0] in ("torch", "contextlib")


def _meet(purpose: str, message: Any = None) -> list[Any]:
    """Waits for every rank and returns their messages. Stops if one came for another purpose."""
    place = purpose + _caller()
    if _Job.stopped:
        _stop(f"it carried on to {place} after an error.")
    samples, _samples[:] = _samples[:], []
    values = [sample.read() for sample in samples]
    replies = _swap((place, values, message))
    while replies and any(reply[0] is None for reply in replies):  # that rank only tried, and goes on alone
        replies = _swap((place, values, message))
    if replies is None:
        _stop(f"another rank failed or finished while this one waited for {place}.")
    places, readings, messages = zip(*replies)
    if len(set(places)) > 1:
        paths = "".join(f"\n  rank {index}: {place}" for index, place in enumerate(places))
        _stop(f"the ranks took different paths through the program.{paths}")
    for other in readings[1:]:
        for sample, first, second in zip(samples, readings[0], other):
            if first != second and not sample.agrees(first, second):
                _stop(f"before {place}, {sample.complaint}")
    return list(messages)


def _call_path() -> list[tuple[str, int]]:
    return [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(sys._getframe(1))]


def _try_to_meet(purpose: Any, message: Any) -> list[Any] | None:
    """Every rank's message if all have come here next, by the same calls and for the same purpose."""
    replies = None if _Job.stopped else _swap((None, (purpose, _call_path()), message))
    if replies is None or any(reply[:2] != replies[rank()][:2] for reply in replies):
        return None
    return [reply[2] for reply in replies]


def _portable(error: BaseException) -> BaseException:
    """The error in a form that can be raised on another rank."""
    with suppress(Exception):
        copy: BaseException = pickle.loads(pickle.dumps(error))
        return copy
    return RuntimeError(f"{type(error).__name__}: {error}")

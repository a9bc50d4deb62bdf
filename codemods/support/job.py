"""The job: this process's rank and device."""

from __future__ import annotations

import multiprocessing
import os
import re
import sys
import threading
from contextlib import contextmanager
from typing import Any, ClassVar, Iterator

import torch


class _Job:
    pid: int | None = None  # of the process that called setup(); a loader worker has another
    device = torch.device("cpu")
    groups: ClassVar[dict[str, Any]] = {}  # by device type; the default group is left to DDP and the script
    pending: ClassVar[list[Any]] = []  # (function, argument) that all ranks call after the next exchange
    work: Any = None  # the handle of the last exchange
    mode = ""  # "each rank" in code that ranks run independently, "one rank" while the others wait
    is_idle = False  # whether the current batch is too small to give this rank a chunk
    defer_gather: Any = None  # set by run_apart() to what stands in for an output
    stdout, debug = 1, bool(os.environ.get("DDP_SUPPORT_DEBUG"))
    shares_errors = False  # whether ranks look for each other's errors before every collective
    has_lost_rank = stopped = False  # whether another rank has exited, and whether this one was told to


def is_distributed() -> bool:
    """Whether this is a rank of a torchrun job, or a loader worker of one."""
    return bool(_Job.pid or ("DDP_SUPPORT_JOINED" in os.environ and multiprocessing.parent_process()))


def rank() -> int:
    return int(os.environ["RANK"]) if is_distributed() else 0


def world_size() -> int:
    return int(os.environ["WORLD_SIZE"]) if is_distributed() else 1


def _own_error() -> Any:
    """The exception that this rank is handling, unless the other ranks know of it."""
    error = sys.exc_info()[1]
    return None if hasattr(error, "_is_shared") else error


def _in_lockstep() -> bool:
    """Whether every rank is sure to come here too, so that a collective cannot hang."""
    in_thread = not threading.current_thread().name.startswith(("MainThread", "Dummy"))  # or in autograd's
    # These can be raised on one rank at any line, while the others wait in a backward pass.
    sudden = "KeyboardInterrupt|DataLoader worker" + "|OutOfMemory" * (not _Job.shares_errors)
    is_interrupted = re.search(sudden, repr(_own_error()))
    return _Job.pid == os.getpid() and not (_Job.mode or in_thread or is_interrupted)


@contextmanager
def _in_mode(mode: str) -> Iterator[None]:
    before, _Job.mode = _Job.mode, mode
    try:
        yield
    finally:
        _Job.mode = before


@contextmanager
def unsynchronized() -> Iterator[None]:
    """Decorates code that each rank reaches at its own pace. Helpers in it do not wait for other ranks."""
    with _in_mode(_Job.mode or ("each rank" if _in_lockstep() else "")):
        yield

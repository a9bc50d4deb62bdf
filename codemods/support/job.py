"""What this process knows about the job that it is part of."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import contextmanager
from typing import Any, Iterator

# Set by setup() and inherited by child processes, which must not join the job again.
_JOINED = "DDP_SUPPORT_JOINED"


class _Job(threading.local):
    """`alone` is per thread; the class attributes are shared by the whole process."""

    pid: int | None = None  # of the process that joined, so a forked worker is told apart
    rank = size = local_size = 0  # from the environment, which is slow to read
    stopped = False
    alone = False


_job = _Job()


def _started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and _JOINED not in os.environ


def is_distributed() -> bool:
    """Whether this is a rank of a torchrun job, or a loader worker of one."""
    if _Job.pid is not None:
        return True
    return _JOINED in os.environ and multiprocessing.current_process().name != "MainProcess"


def rank() -> int:
    if _Job.pid is not None:
        return _Job.rank
    return int(os.environ["RANK"]) if is_distributed() else 0


def world_size() -> int:
    return _Job.size or (int(os.environ["WORLD_SIZE"]) if is_distributed() else 1)


def _can_communicate() -> bool:
    return _Job.pid == os.getpid() and not _job.alone


@contextmanager
def _alone() -> Iterator[None]:
    """Marks code that the other ranks are not running, so that it never waits for them."""
    before, _job.alone = _job.alone, True
    try:
        yield
    finally:
        _job.alone = before


def _in_lockstep() -> bool:
    """Whether every rank is sure to reach this same point, so that waiting for them is safe."""
    if not _can_communicate() or threading.current_thread() is not threading.main_thread():
        return False
    if isinstance(sys.exc_info()[1], KeyboardInterrupt):  # it hits each rank at another place
        return False
    signals = (getattr(signal, name, signal.SIGINT) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"))
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signals]
    frame: Any = sys._getframe()
    while frame is not None:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        # Logs and progress bars write at their own pace, perhaps to a stream that is copied to a file.
        reporting = module in ("logging", "warnings") or (module == "tqdm.std" and code.co_name != "__iter__")
        if reporting or module == "torch.utils.data._utils.fetch":
            return False
        if code in handlers or code.co_name in ("__del__", "_run_replica"):
            return False
        frame = frame.f_back
    return True

"""Setup: joining the job, and printing each message once."""

from __future__ import annotations

import atexit
import datetime
import functools
import io
import logging
import os
import sys
import time
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .exchange import _exchange, _stop
from .job import _Job, rank
from .launcher import _becomes_a_rank
from .optimizers import _average_outside_gradients
from .randomness import _GpuRng


def setup(name: str = "__main__") -> None:
    """Joins the torchrun job, if any. All ranks then draw the same random numbers, and only rank 0 prints."""
    if name != "__main__" or not _becomes_a_rank():
        return
    os.environ["DDP_SUPPORT_JOINED"], _Job.pid = "1", os.getpid()  # a child process must not join again
    os.environ.setdefault("NCCL_DEBUG_FILE", "/dev/stderr")
    if torch.cuda.is_available():
        if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
            _stop("this node has fewer GPUs than ranks. Lower --nproc-per-node.")
        _Job.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(_Job.device)
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    # The long timeout is for downloads and prompts on rank 0.
    _Job.groups["cpu"] = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=1))
    _exchange("setup")
    if torch.cuda.is_available():
        _Job.groups["cuda"], _GpuRng.default_seed = dist.new_group(), torch.cuda.initial_seed()
    atexit.register(_leave)
    register_optimizer_step_pre_hook(_average_outside_gradients)
    warnings.showwarning = _show_warning  # type: ignore[assignment]
    if rank() != 0:
        _Job.stdout = os.dup(1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.stderr, sys.excepthook = io.TextIOWrapper(io.FileIO(os.devnull, "w")), _show_error
        logging.disable(logging.WARNING)


def _show_error(*error: Any) -> None:
    sys.stderr = sys.__stderr__
    sys.__excepthook__(*error)


def _show_warning(*warning: Any) -> None:
    text = warnings.formatwarning(*warning[:4])
    if rank() == 0 or _Job.pid != os.getpid():
        _print_once(text)
    else:
        _Job.pending.append((_print_once, text))


@functools.lru_cache(maxsize=1000)
def _print_once(text: str) -> None:
    sys.stderr.write(text)


def _leave() -> None:
    is_rank, _Job.pid = _Job.pid == os.getpid(), -1  # what runs at exit can no longer communicate
    if is_rank and not hasattr(sys, "last_value"):  # after an error it could wait for ever
        time.sleep(0.25)  # gloo's threads need the GIL to free their last tensors
        dist.destroy_process_group()

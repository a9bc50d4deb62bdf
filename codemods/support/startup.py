"""Joining the job that torchrun started."""

from __future__ import annotations

import atexit
import datetime
import logging
import os
import sys
import time
import traceback
import zlib
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .job import _JOINED, _Job, _started_by_torchrun, rank
from .meeting import _meet, _stop
from .messages import _hang_up
from .optimizers import _number_parameter, _share_outside_gradients
from .randomness import _follow_rank_zero, _random_news, _Streams
from .transfers import _under_way


class _ErrorsOnly:
    """The stderr of every rank but the first: drops progress bars and logs, and lets errors through."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        from_interpreter = sys._getframe().f_back is None  # such as the message of sys.exit()
        if from_interpreter or sys.exc_info()[0] or hasattr(sys, "last_value"):
            self._stream.write(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def setup(name: str = "__main__") -> None:
    """Joins the torchrun job, if there is one. Does nothing in a module that is only being imported.

    From here on this rank sees its own GPU alone, as cuda:0; every rank draws the same random numbers;
    and only rank 0 prints.
    """
    if name != "__main__" or not _started_by_torchrun():
        return
    os.environ[_JOINED] = "1"
    _Job.rank, _Job.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    _Job.pid, _Job.local_size = os.getpid(), int(os.environ["LOCAL_WORLD_SIZE"])
    if torch.cuda.is_initialized():
        _stop("CUDA was used before setup(), so this rank cannot choose its GPU. Call setup() earlier.")
    gpu = _own_gpu(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if gpu is None:
        _stop("CUDA_VISIBLE_DEVICES lists fewer GPUs than there are ranks. Lower --nproc-per-node.")
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    if torch.__version__ < "2.4":  # these would write into the program's own log
        for logger in ("torch.distributed.distributed_c10d", "torch.nn.parallel.distributed"):
            logging.getLogger(logger).setLevel(logging.WARNING)
    # The long timeout is for downloads and prompts on rank 0. A rank that strays is noticed at once.
    dist.init_process_group("gloo", timeout=datetime.timedelta(days=1))
    atexit.register(_leave)
    seed, news = _meet("setup", (torch.initial_seed(), _random_news()))[0]
    torch.cuda.manual_seed(seed)
    _Streams.unchosen_seed = seed
    _follow_rank_zero(news)
    register_module_parameter_registration_hook(_number_parameter)
    register_optimizer_step_pre_hook(_share_outside_gradients)
    if rank() != 0:
        sys.stdout.flush()
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        sys.stderr = _ErrorsOnly(sys.stderr)


def _own_gpu(visible: str | None) -> str | None:
    """This rank's entry in a CUDA_VISIBLE_DEVICES list, if the list has one for every rank."""
    count = _Job.local_size
    if visible is None:
        visible = ",".join(map(str, range(count)))
    elif visible.strip() in ("", "-1"):
        visible = "," * count
    elif len(visible.strip(", ").split(",")) < count:
        return None
    return visible.split(",")[int(os.environ["LOCAL_RANK"])].strip()


def _leave() -> None:
    if _Job.pid == os.getpid():
        if rank() != 0 and hasattr(sys, "last_value") and not isinstance(sys.stderr, _ErrorsOnly):
            # The program sent stderr to a file, which only rank 0 writes.
            traceback.print_last(file=sys.__stderr__)
        _Job.pid = -1  # still this rank for what runs at exit, but no longer able to meet
        _hang_up()
        if not _Job.stopped and not hasattr(sys, "last_value"):  # after an error it could wait for ever
            with suppress(RuntimeError):  # another rank has left already
                for transfer in _under_way:
                    transfer.wait()
            # gloo's threads need the GIL to free their last tensors. If they still wait for it, older torch
            # hangs in the next call, and any torch can abort as Python shuts down.
            time.sleep(0.25)
            dist.destroy_process_group()


def share_hash_seed(name: str = "__main__") -> None:
    """Restarts this rank, if need be, so that every rank iterates over a set in the same order."""
    if name == "__main__" and _started_by_torchrun() and os.getenv("PYTHONHASHSEED", "random") == "random":
        os.environ["PYTHONHASHSEED"] = str(zlib.crc32(os.environ["TORCHELASTIC_RUN_ID"].encode()))
        spec = sys.modules["__main__"].__spec__
        arguments = ["-u", *(["-m", spec.name] if spec else sys.argv[:1]), *sys.argv[1:]]
        os.execv(sys.executable, [sys.executable, *getattr(sys, "orig_argv", [None, *arguments])[1:]])

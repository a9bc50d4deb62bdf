"""Launching: torchrun, Slurm and DDP_VISIBLE_DEVICES."""

from __future__ import annotations

import functools
import gc
import os
import signal
import sys
import threading
import time
import zlib

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


def _started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "DDP_SUPPORT_JOINED" not in os.environ


def _own_command() -> list[str]:
    spec = sys.modules["__main__"].__spec__
    arguments = ["-u", *(["-m", spec.name] if spec else sys.argv[:1]), *sys.argv[1:]]
    return [sys.executable, *getattr(sys, "orig_argv", [None, *arguments])[1:]]


def _becomes_a_rank() -> bool:
    """Whether to join a job. With DDP_VISIBLE_DEVICES=0,1, `python` restarts the script under torchrun."""
    if "DDP_SUPPORT_JOINED" in os.environ:
        return False
    is_in_shell = "SLURM_PTY_PORT" in os.environ and os.getenv("SLURM_PROCID") == "0"  # srun --pty bash
    if not is_in_shell and int(os.getenv("SLURM_STEP_NUM_TASKS", 1)) > int(os.getenv("GROUP_WORLD_SIZE", 1)):
        sys.exit(
            "ddp_support: srun's tasks would run as separate copies. If you mean that, set "
            "SLURM_STEP_NUM_TASKS=1 in each. For one job, ask for --ntasks-per-node=1 and run\n"
            "  srun torchrun --nnodes=$SLURM_JOB_NUM_NODES --nproc-per-node=gpu --rdzv-backend=c10d "
            f"--rdzv-id=$SLURM_JOB_ID --rdzv-endpoint=$(hostname):29400 {' '.join(sys.argv)}"
        )
    devices = os.getenv("DDP_VISIBLE_DEVICES", "").strip(", ")
    if _started_by_torchrun():
        threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
        if devices:
            register_optimizer_step_pre_hook(lambda *_: _warn_unless_wrapped())
    elif devices:
        os.environ["CUDA_VISIBLE_DEVICES"], ranks = devices, len(devices.split(","))
        os.environ.setdefault("PET_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2")
        os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1000000")  # a handler gets its time
        torchrun = f"-m torch.distributed.run --standalone --nproc-per-node={ranks} --no-python --".split()
        os.execv(sys.executable, [sys.executable, *torchrun, *_own_command()])
    return _started_by_torchrun()


def _end_with(launcher: int) -> None:
    """Stops this rank if torchrun is killed."""
    while os.getppid() == launcher:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(30)
    os._exit(1)


@functools.lru_cache(maxsize=None)
def _warn_unless_wrapped() -> None:
    if not any(issubclass(type(it), torch.nn.DataParallel) for it in gc.get_objects()):
        print("ddp_support: no model is wrapped, so each GPU runs the whole batch.", file=sys.stderr)


def share_hash_seed(name: str = "__main__") -> None:
    """Restarts this rank, if need be, so that every rank iterates over a set in the same order."""
    if name == "__main__" and _started_by_torchrun() and os.getenv("PYTHONHASHSEED", "random") == "random":
        os.environ["PYTHONHASHSEED"] = str(zlib.crc32(os.environ["TORCHELASTIC_RUN_ID"].encode()))
        os.execv(sys.executable, _own_command())

"""Emulates the CUDA driver's state: which GPUs exist, which are visible, and which is current.

A device is an int here: a GPU's index, `CPU` or `UNDECIDED`.
"""

from __future__ import annotations

import contextlib
import numbers
import os
import threading
import uuid
from typing import Any, Iterator

import torch

from .. import MAX_GPUS, USAGE_VARIABLE, is_older

CPU = -1
# The tag of a tensor that torch's C++ allocated with `input.options()`, which always says CPU. It takes the
# device of the first tensor that it is used with.
UNDECIDED = -2

TORCH_DEVICES = {
    CPU: torch.device("cpu"),
    **{index: torch.device("cuda", index) for index in range(MAX_GPUS)},
}


class _Process:
    def __init__(self) -> None:
        self.gpus = 0
        self.visible: list[int] | None = None  # Fixed when the driver starts.
        self.first_count: int | None = None  # Kept only by torch before 2.4.
        self.initialized = False
        self.forked_after_init = False
        self.used: set[int] = set()
        self.cuda_is_default_type = False


class _Thread(threading.local):
    current = 0
    requested: int | None = None  # The `device=` of the torch call in progress.
    made_undecided = False
    in_custom_kernel = False
    tracing = False  # True while `torch.compile` traces. Its fake tensors get tags too.


process = _Process()
thread = _Thread()


def install(gpus: int) -> None:
    process.gpus = gpus
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    process.forked_after_init = process.visible is not None  # As in CUDA, `is_available()` already counts.
    torch.cuda._initialized = False


def visible() -> list[int]:
    """Returns the physical indices of the visible GPUs. The first call fixes them, as in CUDA."""
    if process.visible is None:
        process.visible = _listed()
    return process.visible


def _listed() -> list[int]:
    """Parses CUDA_VISIBLE_DEVICES. As in CUDA, the list ends at its first invalid entry."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return list(range(process.gpus))
    indices: list[int] = []
    for entry in map(str.strip, setting.split(",")):
        index = _index_of_uuid(entry) if setting.startswith("GPU-") else _index_of_number(entry)
        if index is None:
            break
        if index in indices:
            return []
        indices.append(index)
    return indices


def _index_of_number(entry: str) -> int | None:
    return int(entry) if entry.isdecimal() and int(entry) < process.gpus else None


def _index_of_uuid(entry: str) -> int | None:
    matches = [index for index in range(process.gpus) if f"GPU-{uuid_of(index)}".startswith(entry)]
    return matches[0] if len(matches) == 1 and entry.startswith("GPU-") else None


def uuid_of(machine_index: int) -> uuid.UUID:
    return uuid.uuid5(uuid.NAMESPACE_OID, f"virtual GPU {machine_index}")


def count() -> int:
    """Implements `device_count()`. Before CUDA is initialised, it reads CUDA_VISIBLE_DEVICES on each call."""
    now = len(visible() if process.initialized else _listed())
    # The version is read on each call, so that a test can pose as an older torch.
    if process.first_count is None and is_older(torch.__version__, "2.4"):
        process.first_count = now
    return now if process.first_count is None else process.first_count


def is_available() -> bool:
    if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1":
        return count() > 0
    return bool(visible())


def is_initialized() -> bool:
    return process.initialized and not process.forked_after_init


def initialize() -> None:
    if process.forked_after_init:
        raise RuntimeError(
            "Cannot re-initialize CUDA in forked subprocess. "
            "To use CUDA with multiprocessing, you must use the 'spawn' start method"
        )
    if not process.initialized:
        if not visible():
            raise RuntimeError("No CUDA GPUs are available")
        if (process.first_count or 0) > len(visible()):
            # torch checks the capability of each device that it has counted.
            raise torch.cuda.DeferredCudaCallError(
                "CUDA call failed lazily at initialization with error: device >= 0 && device < num_gpus"
            )
        process.initialized = True
        torch.cuda._initialized = True  # Checkpointing saves the GPUs' random states only if this is set.


def is_index(device: object) -> bool:
    return isinstance(device, numbers.Integral) and not isinstance(device, bool)


def resolve(device: Any) -> int | None:
    """Converts a `device` argument to a GPU's index or `CPU`. Other types, such as meta, give None."""
    if not is_index(device):
        if not isinstance(device, torch.device):
            with torch._C.DisableTorchFunction():
                device = torch.device(device)
        if device.type != "cuda":
            return CPU if device.type == "cpu" else None
        device = thread.current if device.index is None else device.index
    initialize()
    if device < 0:
        raise RuntimeError("Device index must not be negative")
    if device >= len(visible()):
        raise RuntimeError(
            f"CUDA error: invalid device ordinal (cuda:{device}, with {len(visible())} visible)"
        )
    return int(device)


def resolve_gpu(device: Any = None) -> int:
    """Like `resolve`, for arguments that must be a GPU and default to the current one."""
    index = resolve("cuda" if device is None else device)
    if index is None or index == CPU:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return index


@contextlib.contextmanager
def on_thread_of(device: int) -> Iterator[None]:
    """Makes `device` current, as it is in autograd's thread for that GPU. `CPU` changes nothing."""
    outer = thread.current
    thread.current = outer if device == CPU else device
    try:
        yield
    finally:
        thread.current = outer


def record_use(device: int) -> None:
    process.used.add(device)
    path = os.environ.get(USAGE_VARIABLE)
    if path:
        # The physical index, since each rank may have a CUDA_VISIBLE_DEVICES of its own.
        with open(path, "a", encoding="ascii") as file:
            file.write(f"{visible()[device]}\n")


def mismatch(first: int, second: int, operator: object) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{TORCH_DEVICES[first]} and {TORCH_DEVICES[second]}! (in {operator})"
    )

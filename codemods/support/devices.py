"""Devices: each rank uses its own GPU."""

from __future__ import annotations

import enum
import os
from typing import Any

import torch

from .job import _Job, is_distributed, world_size
from .launcher import _started_by_torchrun


def ranks_without_gpus() -> bool:
    """Whether torchrun started this job on the CPU, where ranks take the place of GPUs."""
    return is_distributed() and not torch.cuda.is_available()


def device_count(requested: Any = None) -> Any:
    """How many GPUs share a batch: one per rank under torchrun, else `requested` or all of them."""
    if is_distributed():
        return world_size()
    return torch.cuda.device_count() if requested is None else requested


def own_device(device: Any) -> Any:
    """Under torchrun, this rank's GPU in place of any GPU that `device` names."""
    if not (is_distributed() or _started_by_torchrun()):  # a default may be evaluated before setup()
        return device
    if isinstance(device, (list, tuple, range)):
        return [own_device(item) for item in device]
    if isinstance(device, dict):
        return {source: own_device(target) for source, target in device.items()}
    if isinstance(device, (str, torch.device)) and str(device).startswith("cuda:"):
        return type(device)(f"cuda:{own_device(0)}")
    is_index = hasattr(device, "__index__") and not isinstance(device, (bool, enum.Enum)) and device >= 0
    return (_Job.device.index or 0 if _Job.pid else int(os.environ["LOCAL_RANK"])) if is_index else device


def use_own_gpu() -> None:
    """For the start of a thread, which would otherwise use the first GPU on every rank."""
    if _Job.device.type == "cuda":
        torch.cuda.set_device(_Job.device)


def real_gpus(count: Any) -> Any:
    """A count that came from device_count(), or 0 where the ranks run on the CPU."""
    return 0 if ranks_without_gpus() else count


def visible_devices(devices: Any) -> Any:
    """The value for CUDA_VISIBLE_DEVICES. It comes too late under torchrun, so the ranks move instead."""
    if not is_distributed():
        return devices
    if "CUDA_VISIBLE_DEVICES" in os.environ:  # the launcher has chosen
        return os.environ["CUDA_VISIBLE_DEVICES"]
    present = [str(index) for index in range(torch.cuda.device_count())]
    listed = [int(name) for name in devices.replace(" ", "").split(",") if name in present]
    is_enough = len(set(listed)) == len(listed) >= int(os.environ["LOCAL_WORLD_SIZE"])
    if is_enough and _Job.pid == os.getpid() and not torch.cuda.memory_allocated():
        state = torch.cuda.get_rng_state()
        _Job.device = torch.device("cuda", listed[int(os.environ["LOCAL_RANK"])])
        torch.cuda.set_device(_Job.device)
        torch.cuda.set_rng_state(state)
    return ",".join(present)


def job_devices(visible: Any) -> Any:
    """What was read from CUDA_VISIBLE_DEVICES. Under torchrun, a list with one GPU for each rank."""
    return ",".join(map(str, range(world_size()))) if is_distributed() and visible else visible

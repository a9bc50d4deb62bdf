"""Under torchrun a rank sees one GPU, its own, and the job as a whole has one for each rank."""

from __future__ import annotations

import os
from typing import Any

import torch

from .effects import same
from .job import is_distributed, world_size
from .startup import _own_gpu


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
    if not is_distributed():
        return device
    if isinstance(device, (list, tuple, range)):
        return [own_device(item) for item in device]
    if isinstance(device, dict):
        return {source: own_device(target) for source, target in device.items()}
    if isinstance(device, int):
        return min(device, 0)
    if isinstance(device, (str, torch.device)) and str(device).startswith("cuda:"):
        return type(device)("cuda:0")
    return device


def real_gpus(count: Any) -> Any:
    """A count that came from device_count(), or 0 where the ranks run on the CPU."""
    return 0 if ranks_without_gpus() else count


def visible_devices(devices: Any) -> Any:
    """The value for CUDA_VISIBLE_DEVICES. Under torchrun each rank takes one, if there are enough."""
    if not is_distributed():
        return devices
    devices = same(devices)
    own = None if devices and devices == job_devices(devices) else _own_gpu(devices)  # "0,1" changes nothing
    return os.environ["CUDA_VISIBLE_DEVICES"] if own is None else own


def job_devices(visible: Any) -> Any:
    """What was read from CUDA_VISIBLE_DEVICES. Under torchrun, a list with one GPU for each rank."""
    return ",".join(map(str, range(world_size()))) if is_distributed() and visible else visible

"""Under torchrun a rank sees one GPU, its own, and the job as a whole has one for each rank."""

from __future__ import annotations

import os
from typing import Any

import torch

from .job import is_distributed, world_size
from .startup import _choose_gpu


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


def set_visible_devices(devices: str) -> None:
    """Sets CUDA_VISIBLE_DEVICES. Under torchrun each rank takes one, if there are enough to go round."""
    if is_distributed():
        _choose_gpu(devices)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = devices

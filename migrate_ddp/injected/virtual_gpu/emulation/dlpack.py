"""Keeps a tensor's device on a round trip through DLPack."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..patching import Function, wrap
from .driver import CPU
from .tags import device_of, tag_storage

_capsule_devices: dict[int, int] = {}


def install() -> None:
    for module in (torch, torch.utils.dlpack):
        wrap(module, "to_dlpack", _export)
        wrap(module, "from_dlpack", _import)


def _export(export: Function, tensor: Tensor, **options: Any) -> Any:
    capsule = export(tensor, **options)
    _capsule_devices[id(capsule)] = device_of(tensor)
    return capsule


def _import(convert: Function, source: Any, **options: Any) -> Any:
    if isinstance(source, Tensor) and source.is_cuda:
        return source.detach().to(options.get("device") or source.device, copy=bool(options.get("copy")))
    tensor = convert(source, **options)
    tag_storage(tensor.untyped_storage(), _capsule_devices.pop(id(source), CPU))
    return tensor

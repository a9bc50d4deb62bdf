"""Replaces the C++ behind DataParallel's scatter, gather and broadcast, and the optimizers' grouping.

The Python on top of it is torch's own.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ..patching import replace, wrap
from . import driver
from .driver import CPU
from .tags import copy_to, device_of, move


def install() -> None:
    replace(
        torch._C,
        _broadcast=_broadcast,
        _broadcast_coalesced=_broadcast_all,
        _scatter=_scatter,
        _gather=_gather,
    )
    wrap(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device_and_dtype)


def _broadcast(tensor: Tensor, targets: Sequence[int]) -> list[Tensor]:
    return [move(tensor, driver.resolve_gpu(target)) for target in targets]


def _broadcast_all(tensors: Sequence[Tensor], targets: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    if any(device_of(tensor) != targets[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {targets[0]}")
    others = map(driver.resolve_gpu, targets[1:])
    return [list(tensors), *([copy_to(tensor.detach(), other) for tensor in tensors] for other in others)]


def _scatter(
    tensor: Tensor, targets: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: object
) -> list[Tensor]:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(targets), dim)
    return [move(chunk, driver.resolve_gpu(target)) for chunk, target in zip(chunks, targets)]


def _gather(tensors: Sequence[Tensor], dim: int, target: int | None) -> Tensor:
    for index, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(
                f"Expected all input tensors to be CUDA tensors, but tensor at index {index} has device 'cpu'"
            )
    device = CPU if target == CPU else driver.resolve_gpu(target)
    return torch.cat([move(tensor, device) for tensor in tensors], dim)


def _group_by_device_and_dtype(group: Any, lists: Sequence[Sequence[Any]], with_indices: bool = False) -> Any:
    groups: dict[object, tuple[list[list[Any]], list[int]]] = {}
    # The original checks lengths and dtypes, but sees only one device.
    for (_, dtype), (_, indices) in group(lists, True).items():
        for index in indices:
            key = lists[0][index].device, dtype
            members, member_indices = groups.setdefault(key, ([[] for _ in lists], []))
            for member, source in zip(members, lists):
                if source:
                    member.append(source[index])
            if with_indices:
                member_indices.append(index)
    return groups

"""Moving tensors between ranks, many at a time. A meeting always comes first, so none of these can hang."""

from __future__ import annotations

import functools
import math
from itertools import accumulate
from typing import Any, Sequence, Tuple

import torch
import torch.distributed as dist

from .job import rank, world_size
from .meeting import _meet

# The shape and dtype of a tensor.
_Layout = Tuple[Tuple[int, ...], torch.dtype]
_groups: dict[str, Any] = {}
# Transfers that run in the background, and must end before the job does.
_under_way: list[Any] = []


def _group_for(device: torch.device) -> Any:
    """Apart from the meetings, and made late so that the program can still set CUDA_VISIBLE_DEVICES."""
    if device.type not in _groups:
        backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
        _groups[device.type] = dist.new_group(backend=backend)
    return _groups[device.type]


def _layout_of(tensor: torch.Tensor) -> _Layout:
    return tuple(tensor.shape), tensor.dtype


def _batches_of(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Groups the dense tensors that can travel as one, up to about 16 million elements."""
    batches: dict[Any, list[torch.Tensor]] = {}
    seen = 0
    for tensor in (tensor for tensor in tensors if tensor.layout == torch.strided):
        seen += tensor.numel()
        batches.setdefault((tensor.device, tensor.dtype, seen >> 24), []).append(tensor)
    return list(batches.values())


def _flatten(batch: Sequence[torch.Tensor]) -> torch.Tensor:
    with torch.inference_mode(False), torch.no_grad():
        return torch.cat([tensor.reshape(-1) for tensor in batch])


def _overwrite(batch: Sequence[torch.Tensor], flat: torch.Tensor) -> None:
    if rank() != 0:
        for tensor, part in zip(batch, flat.split([tensor.numel() for tensor in batch])):
            target, source = tensor.data, part.view(tensor.shape)
            if 0 in tensor.stride():  # an expanded tensor refuses to be written to as a whole
                held = tuple(slice(None if stride else 1) for stride in tensor.stride())
                target, source = target[held], source[held]
            target.copy_(source)


def _copy_from_rank_zero(tensors: Sequence[torch.Tensor]) -> None:
    for batch in _batches_of(tensors):
        flat = _flatten(batch)
        if flat.numel():
            with torch.inference_mode(False):
                dist.broadcast(flat.view(torch.uint8), 0, _group_for(flat.device))
        _overwrite(batch, flat)


def _is_small(state: Sequence[torch.Tensor]) -> bool:
    return sum(tensor.numel() for tensor in state if tensor.layout == torch.strided) <= 2**17


def _sent_along(state: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Rank 0's tensors, flattened, if they are small enough to travel behind something that is gathered."""
    return list(map(_flatten, _batches_of(state))) if rank() == 0 and _is_small(state) else []


def _take_over(state: Sequence[torch.Tensor], received: list[torch.Tensor]) -> None:
    """`_copy_from_rank_zero`, which takes what was sent along off the end of rank 0's tensors."""
    if _is_small(state):
        for batch in reversed(_batches_of(state)):
            _overwrite(batch, received.pop())
    else:
        _copy_from_rank_zero(state)


def _meet_and_gather(
    purpose: str, message: Any, mine: Sequence[torch.Tensor], device: torch.device
) -> tuple[Sequence[Any], list[list[torch.Tensor]]]:
    """`_meet`, and every rank's tensors: within the messages if they are small, else in one collective."""
    own, enclosed = [_layout_of(tensor) for tensor in mine], None

    def filled(data: torch.Tensor) -> torch.Tensor:
        for slot, tensor in zip(_slots(data, own), mine):
            slot.copy_(tensor)
        return data

    with torch.inference_mode(False), torch.no_grad():
        if mine and device.type == "cpu" and (size := _starts(own)[-1]) * world_size() <= 2**18:
            filled(torch.frombuffer(enclosed := bytearray(size + 16), dtype=torch.uint8))
        messages, layouts, enclosures = zip(*_meet(purpose, (message, own, enclosed)))
        if all(data or not row for data, row in zip(enclosures, layouts)):
            received = [data and torch.frombuffer(data, dtype=torch.uint8) for data in enclosures]
        else:
            longest = max(16, *(_starts(row)[-1] for row in layouts))
            sent, *received = (torch.empty(longest, dtype=torch.uint8, device=device) for _ in [0, *layouts])
            dist.all_gather(received, filled(sent), _group_for(device))
        return messages, [[slot.data for slot in _slots(*pair)] for pair in zip(received, layouts)]


def _slots(data: torch.Tensor, layouts: Sequence[_Layout]) -> list[torch.Tensor]:
    """The tensors that lie in a row of bytes."""
    return [
        data[start : start + _byte_size(shape, dtype)].view(dtype).view(shape)
        for start, (shape, dtype) in zip(_starts(layouts), layouts)
    ]


def _starts(layouts: Sequence[_Layout]) -> list[int]:
    """Where each tensor begins in a row of bytes, aligned for any dtype, and last where the row ends."""
    return [0, *accumulate(-(-_byte_size(*layout) // 16) * 16 for layout in layouts)]


@functools.lru_cache(maxsize=256)
def _byte_size(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.prod(shape) * torch.empty(0, dtype=dtype, device="cpu").element_size()

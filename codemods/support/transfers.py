"""Moving tensors between ranks, many at a time. A meeting always comes first, so none of these can hang."""

from __future__ import annotations

from typing import Any, Sequence, Tuple

import torch
import torch.distributed as dist

from .job import rank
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
    """Groups tensors that can travel as one, up to about 16 million elements."""
    batches: dict[Any, list[torch.Tensor]] = {}
    seen = 0
    for tensor in tensors:
        seen += tensor.numel()
        batches.setdefault((tensor.device, tensor.dtype, seen >> 24), []).append(tensor)
    return list(batches.values())


def _flatten(batch: Sequence[torch.Tensor]) -> torch.Tensor:
    with torch.inference_mode(False), torch.no_grad():
        return torch.cat([tensor.reshape(-1) for tensor in batch])


def _overwrite(batch: Sequence[torch.Tensor], flat: torch.Tensor) -> None:
    if rank() != 0:
        for tensor, part in zip(batch, flat.split([tensor.numel() for tensor in batch])):
            tensor.data.copy_(part.view(tensor.shape))


def _copy_from_rank_zero(tensors: Sequence[torch.Tensor]) -> None:
    for batch in _batches_of(tensors):
        flat = _flatten(batch)
        if flat.numel():
            with torch.inference_mode(False):
                dist.broadcast(flat.view(torch.uint8), 0, _group_for(flat.device))
        _overwrite(batch, flat)


def _gather_and_copy(
    mine: Sequence[torch.Tensor],
    layouts: Sequence[Sequence[_Layout]],
    device: torch.device,
    state: Sequence[torch.Tensor],
) -> list[list[torch.Tensor]]:
    """`_gather_all`, and `_copy_from_rank_zero` for `state`, which travels along if it is small."""
    if sum(tensor.numel() for tensor in state) > 2**17:
        _copy_from_rank_zero(state)
        state = []
    batches = _batches_of(state)
    extra = [((sum(tensor.numel() for tensor in batch),), batch[0].dtype) for batch in batches]
    sent = [*mine, *map(_flatten, batches)] if rank() == 0 else mine
    rows = _gather_all(sent, [[*layouts[0], *extra], *layouts[1:]], device)
    for batch in reversed(batches):
        _overwrite(batch, rows[0].pop())
    return rows


def _gather_all(
    mine: Sequence[torch.Tensor], layouts: Sequence[Sequence[_Layout]], device: torch.device
) -> list[list[torch.Tensor]]:
    """Every rank's tensors, in one collective. `layouts` says what each rank sends."""
    sizes = [[_byte_size(layout) for layout in row] for row in layouts]
    starts = [[sum(-(-size // 16) * 16 for size in row[:k]) for k in range(len(row) + 1)] for row in sizes]
    longest = max(16, *(row[-1] for row in starts))

    def unpack(data: torch.Tensor, source: int) -> list[torch.Tensor]:
        parts = zip(starts[source], sizes[source], layouts[source])
        return [data[start : start + size].view(dtype).view(shape) for start, size, (shape, dtype) in parts]

    def filled(data: torch.Tensor) -> torch.Tensor:
        for slot, tensor in zip(unpack(data, rank()), mine):
            slot.copy_(tensor)
        return data

    with torch.inference_mode(False), torch.no_grad():
        if device.type == "cpu" and longest * len(layouts) <= 2**18:  # a meeting is quicker than gloo
            filled(torch.frombuffer(message := bytearray(longest), dtype=torch.uint8))
            received = [torch.frombuffer(data, dtype=torch.uint8) for data in _meet("a transfer", message)]
        else:
            sent, *received = (torch.empty(longest, dtype=torch.uint8, device=device) for _ in [0, *layouts])
            dist.all_gather(received, filled(sent), _group_for(device))
        return [[part.data for part in unpack(data, source)] for source, data in enumerate(received)]


def _byte_size(layout: _Layout) -> int:
    shape, dtype = layout
    return torch.Size(shape).numel() * torch.empty(0, dtype=dtype, device="cpu").element_size()

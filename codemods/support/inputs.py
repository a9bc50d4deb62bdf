"""Inputs that forward() changes in place. Under DataParallel that reached the caller's first chunk alone."""

from __future__ import annotations

from typing import Any, Sequence

import torch
import torch.distributed as dist

from .job import rank
from .transfers import _group_for


def _scattered(chunk: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A view of the caller's tensor for the first GPU, and a copy for the others."""
    return chunk.to(device, copy=device.type == "cuda" and rank() != 0)


def _input_marks(tensors: Sequence[torch.Tensor], thorough: bool) -> list[Any]:
    """These change with the tensors. A write through `.data` shows only in values, which are slow to read."""

    def mark(tensor: torch.Tensor) -> Any:
        if tensor.requires_grad or tensor.layout != torch.strided or tensor.is_quantized:
            return None
        sample = tensor.reshape(-1)[:: tensor.numel() // 256 | 1].tolist() if thorough else None
        return tensor.is_inference() or tensor._version, repr(sample)  # NaN equals NaN as text

    return list(map(mark, tensors))


def _share_edits(chunks: list[list[torch.Tensor]], edited: Sequence[set[int]], device: torch.device) -> None:
    """Gives every rank's batch the edits that were made through a view."""
    for owner, chunk in enumerate(chunks[:1] if device.type == "cuda" else chunks):
        for tensor in (
            chunk[k] for k in sorted(edited[owner]) if k < len(chunk) and chunk[k].device == device
        ):
            with torch.inference_mode(False), torch.no_grad():
                values = tensor.clone(memory_format=torch.contiguous_format)
                dist.broadcast(values.view(-1).view(torch.uint8), owner, _group_for(device))
            if rank() != owner:
                tensor.data.copy_(values)

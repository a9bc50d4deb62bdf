"""The operators behind SyncBatchNorm, which torch implements only for CUDA."""

from __future__ import annotations

import torch
from torch import Tensor

from ..patching import Function


def _upcast(values: Tensor) -> Tensor:
    """Converts to at least float32, in which CUDA keeps the statistics."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _other_dims(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _per_channel(values: Tensor, batch: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (batch.dim() - 2))


def _scale(invstd: Tensor, weight: Tensor | None, batch: Tensor) -> Tensor:
    return _per_channel(invstd if weight is None else invstd * weight, batch)


def _stats(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_upcast(batch), _other_dims(batch), correction=0)
    return mean, (variance + eps).rsqrt()


def _combine_stats(
    batch: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = _upcast(counts).view(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * counts).sum(0) / total
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalize(
    batch: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    result = (batch - _per_channel(mean, batch)) * _scale(invstd, weight, batch)
    return (result if bias is None else result + _per_channel(bias, batch)).to(batch.dtype)


def _backward_sums(
    grad: Tensor, batch: Tensor, mean: Tensor, invstd: Tensor, *_: object
) -> tuple[Tensor, ...]:
    grad_sum = _upcast(grad).sum(_other_dims(batch))
    centred_sum = (grad * (batch - _per_channel(mean, batch))).sum(_other_dims(batch))
    return grad_sum, centred_sum, centred_sum * invstd, grad_sum.clone()


def _backward_input(
    grad: Tensor,
    batch: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    through_variance = (batch - _per_channel(mean, batch)) * _per_channel(
        invstd**2 * centred_sum / total, batch
    )
    result = (grad - _per_channel(grad_sum / total, batch) - through_variance) * _scale(invstd, weight, batch)
    return result.to(batch.dtype)


KERNELS: dict[str, Function] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _combine_stats,
    "batch_norm_elemt": _normalize,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _backward_input,
}

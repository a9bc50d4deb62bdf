"""Scatter and gather between ranks. Each is the other's backward."""

from __future__ import annotations

from collections import UserDict
from typing import Any, Callable, ClassVar, Sequence

import torch
import torch.distributed as dist

from .exchange import _look_for_errors
from .job import _Job, rank


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuilds nested tuples, lists and dicts with `function` applied to what they hold."""
    if isinstance(value, (dict, UserDict)) and value:
        return type(value)([(key, _map(function, item)) for key, item in value.items()])
    if isinstance(value, (tuple, list)) and not all(isinstance(item, (str, bytes)) for item in value):
        return getattr(value, "_make", type(value))([_map(function, item) for item in value])
    return function(value)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _map(lambda leaf: found.append(leaf) or leaf, value)  # type: ignore[func-returns-value]
    return found


def _broadcast(tensors: Sequence[torch.Tensor]) -> None:
    """Overwrites tensors with rank 0's, in one collective."""
    tensors = [t.data for t in tensors if t.numel() and t.layout == torch.strided and 0 not in t.stride()]
    if tensors := sorted(tensors, key=lambda t: -t.element_size()):  # so that each stays aligned
        parts = [t.flatten().contiguous().view(torch.uint8) for t in tensors]
        dist.broadcast(flat := torch.cat(parts), 0, _Job.groups[flat.device.type])
        for tensor, part in zip(tensors, flat.split(list(map(len, parts)))) if rank() != 0 else ():
            tensor.copy_(part.view(tensor.dtype).view_as(tensor))


class _Gather(torch.autograd.Function):
    """Concatenates the ranks' rows. Backward multiplies by the number of ranks, since DDP takes the mean."""

    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    @torch.inference_mode(False)  # or gloo's thread cannot write the result, in older torch
    def forward(ctx: Any, rows: torch.Tensor, sizes: list[int], call: Any, anchor: Any) -> Any:
        ctx.sizes, ctx.call = sizes, call
        whole = rows.new_empty(sum(sizes), *rows.shape[1:])
        parts, group = whole.split(sizes), _Job.groups[rows.device.type]
        parts[rank()].copy_(rows.detach())
        _look_for_errors("a gather")
        data = [part.flatten().view(torch.uint8) for part in parts] if whole.numel() else []
        if data and len(set(sizes)) > 1:
            sent = [dist.broadcast(it, k, group, async_op=True) for k, it in enumerate(data) if sizes[k]]
            for work in sent:
                work.wait()
        elif data and rows.is_cuda:  # in place, where the list form would allocate a second copy
            all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            all_gather(whole.view(-1).view(torch.uint8), data[rank()], group)
        elif data:
            dist.all_gather(data, data[rank()], group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _Scatter.apply(grad, ctx.sizes, ctx.call) * ctx.call.scale, None, None, None


class _Scatter(torch.autograd.Function):
    """This rank's rows of a tensor that every rank holds whole."""

    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, sizes: list[int], call: Any) -> Any:
        ctx.sizes, ctx.call = sizes, call
        return whole.split(sizes)[rank()].clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _Gather.apply(grad / ctx.call.scale, ctx.sizes, ctx.call, ctx.call.anchor), None, None


class _AllReduce(torch.autograd.Function):
    """The sum over all ranks, with gradients."""

    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor) -> Any:
        total = part.clone(memory_format=torch.contiguous_format)
        _look_for_errors("a sum")
        dist.all_reduce(total, group=_Job.groups[total.device.type])
        return total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _AllReduce.apply(grad)

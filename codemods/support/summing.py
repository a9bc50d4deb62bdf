"""Adding up the replicas' gradients inside the graph, where autograd.grad and hooks see the sum."""

from __future__ import annotations

import weakref
from typing import Any, Callable, ClassVar

import torch
import torch.distributed as dist

from .exchange import _look_for_errors, _stop
from .job import _Job


class _Sum(torch.autograd.Function):
    """All-reduces in forward. Each rank then gets the whole gradient of its part."""

    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, call: Any, anchor: Any) -> Any:
        ctx.call = call  # keeps it alive for a second derivative
        total = part.clone(memory_format=torch.contiguous_format)
        _look_for_errors("a sum")
        dist.all_reduce(total, group=_Job.groups[total.device.type])
        return total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _Replicate.apply(None, grad)[0], None, None


class _Replicate(torch.autograd.Function):
    """The identity, whose backward sums the ranks' gradients. An extra last output is for the anchor."""

    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: torch.Tensor) -> Any:
        ctx.call, ctx.tensors, ctx.early = call and weakref.ref(call), tensors, [None] * len(tensors)
        ctx.set_materialize_grads(False)
        return (*(tensor.detach() for tensor in tensors), tensors[0].new_empty(0))

    @staticmethod
    def backward(ctx: Any, *arrived: Any) -> Any:
        call = ctx.call and ctx.call()
        grads = [a if b is None else b if a is None else a + b for a, b in zip(arrived, ctx.early)]
        if ctx.call and arrived[-1] is None:  # an inner pass of re-entrant checkpointing
            if not (call and call.in_backward):
                _stop("a gradient reached a replica without passing through its outputs.")
            ctx.early = grads
            return (None,) * len(arrived)
        ctx.early = [None] * len(grads)
        grads = [torch.zeros_like(t) if grad is None else grad for t, grad in zip(ctx.tensors, grads)]
        flat = torch.cat([grad.to_dense().reshape(-1) for grad in grads])
        total = _Sum.apply(flat, call, call and call.anchor).split([grad.numel() for grad in grads])
        sums = [part.view(grad.shape).to(grad.dtype) for part, grad in zip(total, grads)]
        return (None, *(s.to_sparse(1) if grad.is_sparse else s for s, grad in zip(sums, grads)))


class _Entrance(torch.autograd.Function):
    """Marks the backward pass that comes in through the gathered outputs."""

    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    def forward(ctx: Any, call: Any, last: torch.Tensor) -> Any:
        ctx.call = weakref.ref(call)
        return last.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        ctx.call().in_backward = True
        return None, grad

"""Layers outside the wrapper, which must stay equal on all ranks."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist

from .exchange import _exchange, _look_for_errors
from .job import _in_lockstep, _Job, world_size

# The parameters whose gradients a wrapper or a hook reduces, by their id.
_reduced: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
def _averaged(grad: Any) -> Any:
    if grad is None or grad.is_sparse or grad.requires_grad or not _in_lockstep():
        return grad
    grad = (grad / world_size()).contiguous()
    _look_for_errors("a gradient")
    dist.all_reduce(grad, group=_Job.groups[grad.device.type])
    return grad


def _average_outside_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Every rank computes the gradients of unwrapped layers. Averaging removes differences in rounding."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    new = [p for p in parameters if p.requires_grad and id(p) not in _reduced]
    if new and _in_lockstep():
        for parameter in new:
            _reduced[id(parameter)] = parameter
            parameter.register_hook(_averaged)
        # The hooks come too late for this step. Parameters from a set have another order on each rank.
        if len(set(_exchange("an optimizer step", tuple(p.sum().item() for p in parameters)))) == 1:
            for grad in (p.grad for p in parameters if p.grad is not None and not p.grad.is_sparse):
                grad.detach().copy_(_averaged(grad.detach()))

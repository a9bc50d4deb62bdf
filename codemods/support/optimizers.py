"""Keeps parameters outside any wrapped model equal on all ranks, even if GPU kernels round differently."""

from __future__ import annotations

import itertools
import warnings
import weakref
from typing import Any, Sequence

import torch

from .job import _in_lockstep, world_size
from .meeting import _expect_same, _meet, _Sample, _stop
from .transfers import _copy_from_rank_zero

_wrapped_ids: set[int] = set()  # of the living parameters of wrapped models
_numbers: dict[int, int] = {}  # in the order in which the living parameters were registered
_counter = itertools.count()


def _mark_as_wrapped(parameters: Sequence[torch.Tensor]) -> None:
    for parameter in [p for p in parameters if id(p) not in _wrapped_ids]:
        _wrapped_ids.add(id(parameter))
        weakref.finalize(parameter, _wrapped_ids.discard, id(parameter))


def _number_parameter(module: Any, name: str, parameter: Any) -> None:
    if parameter is not None and id(parameter) not in _numbers:
        _numbers[id(parameter)] = next(_counter)
        weakref.finalize(parameter, _numbers.pop, id(parameter))


def _dense_gradients(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    return [p.grad for p in parameters if p.grad is not None and not p.grad.is_sparse]


def _share_outside_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    parameters.sort(key=lambda p: _numbers.get(id(p), -1))  # a set gives them in another order on each rank
    outside = _dense_gradients([p for p in parameters if id(p) not in _wrapped_ids])
    if not outside or world_size() == 1 or not _in_lockstep():
        return
    inside = _dense_gradients([p for p in parameters if id(p) in _wrapped_ids])
    if not _wrapped_ids:
        warnings.warn(
            "No model has been split between the ranks, so each computes the whole batch. "
            "Is the wrap switched off by an option?",
            stacklevel=1,
        )
    # Clipping by the total norm passes a difference in the outside gradients on to all the others.
    probe = _Sample(inside[-2:], 0, "").read() if inside else None
    if unnumbered := [p for p in parameters if id(p) not in _numbers and id(p) not in _wrapped_ids]:
        _expect_same(
            unnumbered[:16], 1e-3, "the optimizer's parameters differed, or came in the order of a set."
        )
    sizes, probes = zip(*_meet("an optimizer step", ([grad.numel() for grad in outside], probe)))
    if any(other != sizes[0] for other in sizes):
        _stop("the ranks have gradients for different parameters.")
    _copy_from_rank_zero(outside if all(other == probes[0] for other in probes) else outside + inside)

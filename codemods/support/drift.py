"""Noticing that the ranks' weights have drifted apart, by the sum of each."""

from __future__ import annotations

import weakref
from typing import Any, Iterable, Sequence

import torch

from .meeting import _meet, _stop

_watches: weakref.WeakKeyDictionary[torch.nn.Module, _Watch] = weakref.WeakKeyDictionary()


class _Watch:
    """When a model's weights are compared. Reading them stalls the GPU, so most calls go without."""

    count = 0

    def __init__(self, module: torch.nn.Module) -> None:
        self.number = _Watch.count = _Watch.count + 1  # the same on every rank
        self.calls = self.calls_in_mode = 0
        self.training, self.has_run = module.training, False
        _watches[module] = self

    def is_due(self, training: bool) -> bool:
        """For the first calls, for every eighth, and where training gives way to evaluation."""
        starts_phase = training != self.training and self.calls_in_mode > 2
        self.calls_in_mode = self.calls_in_mode + 1 if training == self.training else 1
        self.calls, self.training, self.has_run = self.calls + 1, training, True
        return starts_phase or self.calls < 8 or self.calls % 8 == 0


def _summable(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [p for p in parameters if p.layout == torch.strided and not (p.is_quantized or p.is_meta)]


def _sums_of(parameters: Iterable[torch.Tensor]) -> list[float]:
    with torch.no_grad():
        sums = [parameter.real.sum(dtype=torch.float32) for parameter in _summable(parameters)]
        return torch.stack([total.to(sums[0].device) for total in sums]).tolist() if sums else []


def _compare_sums(parameters: Iterable[torch.Tensor], reports: Sequence[Any]) -> None:
    for other in (report for report in reports if report is not None and report != reports[0]):
        for parameter, a, b in zip(_summable(parameters), reports[0] or (), other):
            if abs(a - b) > 1e-4 * (abs(a) + parameter.detach().real.float().norm().item()):
                _stop(
                    f"the ranks held different weights, in a parameter of shape {tuple(parameter.shape)}. "
                    "Something changes it on one rank only. If forward() writes to its `.data`, write to the "
                    "parameter itself, under torch.no_grad()."
                )


def _meet_with_equal_weights(purpose: str) -> None:
    """A meeting that also compares the models that have run since the last of its kind."""
    parameters = {}
    for module, watch in list(_watches.items()):
        if watch.has_run:
            parameters[watch.number], watch.has_run = list(module.parameters()), False
    reports = _meet(purpose, {number: _sums_of(weights) for number, weights in parameters.items()})
    for number, weights in parameters.items():  # another rank may have freed that model already
        _compare_sums(weights, [report.get(number) for report in reports])

"""Parameters that forward() writes, such as codebooks. DataParallel kept the first replica's write alone."""

from __future__ import annotations

from collections import Counter
from contextlib import contextmanager
from typing import Any, Iterator, Sequence

import torch

from .job import rank


class _WrittenWeights:
    """Finds out which parameters a model writes, so that a frozen backbone need not be sent at every step."""

    def __init__(self) -> None:
        self.known: set[int] = set()
        self.calls: Counter[Any] = Counter()

    @contextmanager
    def watching(self, module: Any, parameters: Sequence[torch.Tensor]) -> Iterator[None]:
        # A write through `.data` shows only in the values. Reading them stalls the GPU, so it is done for
        # the first calls in each mode.
        mode = torch.is_grad_enabled(), len(parameters), *[layer.training for layer in module.modules()]
        self.calls[hash(mode)] += 1
        thorough = self.calls[hash(mode)] <= 3
        before = [_mark_of(p, thorough) for p in parameters]
        yield
        for parameter, mark in zip(parameters, before):
            if _mark_of(parameter, thorough) != mark:
                self.known.add(id(parameter))
                if rank() != 0 and torch.is_grad_enabled():
                    # Rank 0's values are about to land here, and backward needs those that the replica wrote.
                    parameter.data = parameter.data.clone()

    def for_replica(self, parameter: torch.Tensor, gated: torch.Tensor | None) -> torch.Tensor:
        if not torch.is_grad_enabled() and rank() == 0:
            return parameter
        alias = parameter.detach() if gated is None else gated  # `.data =` is lost, as under DataParallel
        return alias.clone() if id(parameter) in self.known and rank() != 0 else alias

    def among(self, parameters: Sequence[torch.Tensor]) -> list[int]:
        return [index for index, p in enumerate(parameters) if id(p) in self.known]


def _mark_of(parameter: torch.Tensor, thorough: bool) -> Any:
    if parameter.layout != torch.strided or parameter.is_quantized:
        return None
    total = parameter.detach().real.sum(dtype=torch.float64).item() if thorough else 0
    return parameter.is_inference() or parameter._version, parameter.data_ptr(), total

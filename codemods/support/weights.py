"""Parameters that forward() writes, such as codebooks. DataParallel kept the first replica's write alone."""

from __future__ import annotations

import operator
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import compress
from typing import Any, Iterator, Sequence

import torch

from .job import rank


class _WrittenWeights:
    """Finds out which parameters a model writes, so that a frozen backbone need not be sent at every step."""

    def __init__(self) -> None:
        self.known: set[int] = set()
        self.calls: Counter[Any] = Counter()

    @contextmanager
    def watching(self, layers: Sequence[Any], parameters: Sequence[torch.Tensor]) -> Iterator[None]:
        # A write through `.data` shows only in the values. Reading them stalls the GPU, so it is done for
        # the first calls in each mode and with each new parameter.
        mode = torch.is_grad_enabled(), *map(id, parameters), *[layer.training for layer in layers]
        self.calls[hash(mode)] += 1
        thorough = self.calls[hash(mode)] <= 3
        before = _marks_of(parameters, thorough)
        yield
        after = _marks_of(parameters, thorough)
        for parameter in compress(parameters, map(operator.ne, before, after)):
            self.known.add(id(parameter))
            if rank() != 0 and torch.is_grad_enabled():
                # Rank 0's values are about to land here, and backward needs those that the replica wrote.
                parameter.data = parameter.data.clone()

    def stand_ins(self, parameters: Sequence[torch.Tensor], gated: dict[int, Any]) -> dict[int, Any]:
        """What a replica holds for each tensor's id. `.data =` on those is lost, as under DataParallel."""
        if not torch.is_grad_enabled() and rank() == 0:
            return {}
        aliases = {**{id(p): p.detach() for p in parameters if id(p) not in gated}, **gated}
        if self.known and rank() != 0:
            aliases.update({key: aliases[key].clone() for key in self.known.intersection(aliases)})
        return aliases

    def among(self, parameters: Sequence[torch.Tensor]) -> list[int]:
        return [index for index, p in enumerate(parameters) if id(p) in self.known] if self.known else []


def _marks_of(parameters: Sequence[torch.Tensor], thorough: bool) -> list[Any]:
    if not thorough:
        with suppress(RuntimeError):  # a sparse tensor has no address, and one for inference no version
            return [(parameter._version, parameter.data_ptr()) for parameter in parameters]
    return [_mark_of(parameter, thorough) for parameter in parameters]


def _mark_of(parameter: torch.Tensor, thorough: bool) -> Any:
    if parameter.layout != torch.strided or parameter.is_quantized:
        return None
    total = parameter.detach().real.sum(dtype=torch.float64).item() if thorough else 0
    return parameter.is_inference() or parameter._version, parameter.data_ptr(), total

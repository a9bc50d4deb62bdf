"""Scattering a model's inputs and gathering its outputs, as DataParallel did."""

from __future__ import annotations

from typing import Any

import torch

from .calls import _Call, _chunk_sizes, _is_cache, _to_split
from .chunks import _Gather, _leaves, _map, _Scatter
from .job import _Job, rank, world_size


class _SplitCall(_Call):
    def __init__(self, module: torch.nn.Module, dim: int) -> None:
        super().__init__(module)
        self.dim, self.scale = dim, world_size()

    def scatter(self, inputs: Any) -> Any:
        """This rank's chunk of (args, kwargs). A rank without one runs the first, to no effect."""
        self.inputs, self.count = _to_split(inputs), self.count if any(inputs) else 1
        for tensor in self.inputs:
            self.count = min(self.count, sum(map(bool, _chunk_sizes(tensor.size(self.dim)))) or self.count)
        return _map(lambda it: self._chunk(it) if any(it is t for t in self.inputs) else it, inputs)

    def _chunk(self, tensor: Any) -> Any:
        is_idle = rank() >= self.count
        if not torch.is_tensor(tensor):
            chunk = tensor.rows
        elif tensor.requires_grad:
            rows, sizes = tensor.to(_Job.device).movedim(self.dim, 0), _chunk_sizes(tensor.size(self.dim))
            own = _Scatter.apply(rows, sizes, self)
            return (torch.cat([own[:0], rows[: sizes[0]].detach()]) if is_idle else own).movedim(0, self.dim)
        else:
            chunk = tensor.chunk(world_size(), self.dim)[0 if is_idle else rank()]
        # As under DataParallel, an edit in place reaches the caller from the first GPU alone.
        return chunk.to(_Job.device, non_blocking=True, copy=chunk.is_cuda and rank() != 0)

    def describe(self, outputs: Any) -> list[Any]:
        """For each output: its number of rows, its other sizes, its dtype and whether it needs gradients."""
        shapes = []
        for output in _leaves(outputs):
            if not (torch.is_tensor(output) or output in (None, (), [], {}) or _is_cache(output)):
                raise TypeError(f"A model that returns a {type(output).__name__} cannot be split.")
            shape = torch.is_tensor(output) and list(torch.atleast_1d(output).shape)
            shapes.append(shape and (shape.pop(self.dim), tuple(shape), output.dtype, output.requires_grad))
        return shapes

    def gather(self, outputs: Any) -> Any:
        columns = iter(zip(*self.descriptions))
        return _map(lambda output: self._join(output, next(columns)), outputs)

    def _join(self, output: Any, column: Any) -> Any:
        if output is None or not any(column):
            return ... if _is_cache(output) else output
        lengths, others, dtypes, tracked = zip(*column)
        if len(set(others)) > 1:
            raise RuntimeError(f"The chunks' outputs cannot be joined: their other sizes are {others}.")
        rows = torch.atleast_1d(output).to(_Job.device, dtypes[0]).movedim(self.dim, 0)
        sizes = [*lengths, *[0] * (world_size() - self.count)]
        if _Job.defer_gather and not self.dim and all(sizes):
            return _Job.defer_gather(rows, sizes, self)
        whole = _Gather.apply(rows[: sizes[rank()]], sizes, self, self.anchor if any(tracked) else None)
        return whole.movedim(0, self.dim).contiguous()

"""One forward pass: each rank runs one chunk of the batch, as DataParallel's replicas did."""

from __future__ import annotations

import math
import weakref
from contextlib import contextmanager
from typing import Any, Callable, Iterable, Iterator

import torch

from .chunks import _broadcast, _Gather, _leaves, _map, _Scatter
from .exchange import _exchange, _stop
from .job import _in_mode, _Job, rank, world_size
from .optimizers import _reduced
from .randomness import _own_randomness

_calls: weakref.WeakKeyDictionary[torch.nn.Module, Any] = weakref.WeakKeyDictionary()


def _chunk_sizes(length: int) -> list[int]:
    """The rows that torch.chunk gives to each rank. The last ranks may get none."""
    size = -(-length // world_size())
    return [max(0, min(size, length - index * size)) for index in range(world_size())]


def _sample(tensors: Iterable[Any]) -> list[float]:
    """About 64 values of each tensor, by which ranks compare them."""
    dense = [t.detach().reshape(-1) for t in tensors if torch.is_tensor(t) and t.layout == torch.strided]
    return [value for t in dense for value in t[:: len(t) // 64 | 1].real.float().tolist()]


def _to_split(inputs: Any) -> list[Any]:
    """The tensors among a model's inputs. Refuses a batch that is an object, which cannot be split."""
    tensors = [it for it in _leaves(inputs) if torch.is_tensor(it) or hasattr(type(it), "is_shard")]
    for it in () if tensors else _leaves(inputs):
        if not callable(it) and any(map(torch.is_tensor, _leaves(getattr(it, "__dict__", None)))):
            raise TypeError(f"A {type(it).__name__} cannot be split. Pass its tensors, or a dict of them.")
    return tensors


def _is_cache(output: Any) -> bool:
    """transformers' past_key_values, which cannot be gathered. The caller gets `...` in its place."""
    return any(kind.__name__ == "Cache" for kind in type(output).__mro__)


@contextmanager
def _as_replica(layers: list[Any]) -> Iterator[list[torch.Tensor]]:
    """Undoes what forward() assigns, as DataParallel did. Yields the buffers that it may edit in place."""
    saved = [(layer, dict(vars(layer)), list(layer._buffers.items())) for layer in layers]
    changing, is_first = [], rank() == 0
    for layer, attributes, buffers in saved:
        vars(layer)["_runs_chunk"], is_norm = True, "track_running_stats" in attributes
        for name, buffer in buffers if layer.training or not is_norm else ():
            if buffer is not None:
                changing.append(buffer)
                if not (is_first or is_norm):  # backward may need these values after rank 0's have arrived
                    layer._buffers[name] = buffer.clone()
    try:
        yield changing
    finally:
        for layer, attributes, buffers in saved:
            vars(layer).clear()
            vars(layer).update(attributes)
            for name, buffer in buffers:
                layer._buffers[name] = buffer


class _Call:
    """Scatters the inputs, runs this rank's chunk and gathers the outputs. `count` ranks get a chunk."""

    anchor: torch.Tensor | None = None  # links the gathered outputs to every parameter
    defer_gather: Any = None  # set by run_apart() to what stands in for an output

    def __init__(self, module: torch.nn.Module, dim: int, scale: int) -> None:
        self.module, self.dim, self.scale, self.count = module, dim, scale, world_size()
        self.layers = list(module.modules())
        own = (p for layer in self.layers for p in layer._parameters.values() if p is not None)
        self.parameters = list({id(p): p for p in own}.values())  # as module.parameters(), but faster
        known, calls = _calls.get(module, (None, 0))
        identity = hash(tuple(map(id, self.parameters)))  # a new layer starts the count again
        _calls[module] = identity, (calls := calls + 1 if identity == known else 1)
        # Comparing the ranks stalls the GPU, so it happens at calls 1, 2, 4 and so on, and every 128th.
        self.is_checked = _Job.debug or calls & (calls - 1) == 0 or calls % 128 == 0
        if calls == 1:
            module.to(_Job.device)
            _exchange(f"the first call of a model with {sum(p.numel() for p in self.parameters)} weights")
            _broadcast(self.parameters)
            _reduced.update({id(p): p for p in self.parameters})

    def is_idle(self) -> bool:
        return rank() >= self.count

    def scatter(self, inputs: Any) -> Any:
        """This rank's chunk. A rank without one runs the first, and its outputs are dropped."""
        self.inputs = _to_split(inputs)
        for tensor in self.inputs:
            self.count = min(self.count, sum(map(bool, _chunk_sizes(tensor.size(self.dim)))) or self.count)
        return _map(lambda it: self._chunk(it) if any(it is t for t in self.inputs) else it, inputs)

    def _chunk(self, tensor: Any) -> Any:
        is_idle = self.is_idle()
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

    def run(self, forward: Callable[[], Any], describe: Callable[[Any], Any]) -> tuple[Any, list[Any]]:
        """Returns this rank's outputs and the shapes of every chunk's. All ranks get rank 0's buffers."""
        purpose = f"a forward pass on {[tuple(tensor.size()) for tensor in self.inputs]}"
        samples = [_sample(self.parameters), _sample(self.inputs)] if self.is_checked else []
        _Job.is_idle = self.is_idle()
        try:
            with _in_mode("each rank"), _as_replica(self.layers) as buffers, _own_randomness():
                outputs = forward()
            description = describe(outputs)
        except Exception as error:  # DataParallel raised it in the caller, so every rank does
            if hasattr(error, "_is_shared"):
                raise
            _exchange(purpose, error=error)
        reports = _exchange(purpose, (description, samples, [tuple(buffer.shape) for buffer in buffers]))
        for _, others, _ in reports:
            for first, other, name, limit in zip(reports[0][1], others, ("weights", "batches"), (1e-3, 0.25)):
                if len(first) != len(other) or math.dist(first, other) > limit * math.hypot(*first):
                    _stop(f"the ranks held different {name}.")
        for buffer, shape in zip(buffers, reports[0][2]):
            if buffer.shape != shape:  # forward() has resized it on rank 0
                buffer.data = buffer.new_empty(shape)
        _broadcast(buffers)
        self.inputs = self.layers = []  # the graph keeps this object alive
        return outputs, [report[0] for report in reports[: self.count]]

    def gather(self, outputs: Any, descriptions: list[Any]) -> Any:
        columns = iter(zip(*descriptions))
        return _map(lambda output: self._join(output, next(columns)), outputs)

    def _join(self, output: Any, column: Any) -> Any:
        if output is None or not any(column):
            return ... if _is_cache(output) else output
        lengths, others, dtypes, tracked = zip(*column)
        if len(set(others)) > 1:
            raise RuntimeError(f"The chunks' outputs cannot be joined: their other sizes are {others}.")
        rows = torch.atleast_1d(output).to(_Job.device, dtypes[0]).movedim(self.dim, 0)
        sizes = [*lengths, *[0] * (world_size() - self.count)]
        if _Call.defer_gather and not self.dim and all(sizes):
            return _Call.defer_gather(rows, sizes, self)
        whole = _Gather.apply(rows[: sizes[rank()]], sizes, self, self.anchor if any(tracked) else None)
        return whole.movedim(0, self.dim).contiguous()

    def describe(self, outputs: Any) -> list[Any]:
        """For each output: its number of rows, its other sizes, its dtype and whether it needs gradients."""
        shapes = []
        for output in _leaves(outputs):
            if not (torch.is_tensor(output) or output in (None, (), [], {}) or _is_cache(output)):
                raise TypeError(f"A model that returns a {type(output).__name__} cannot be split.")
            shape = torch.is_tensor(output) and list(torch.atleast_1d(output).shape)
            shapes.append(shape and (shape.pop(self.dim), tuple(shape), output.dtype, output.requires_grad))
        return shapes

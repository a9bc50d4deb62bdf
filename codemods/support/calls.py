"""One forward pass: each rank runs one chunk of the batch, as DataParallel's replicas did."""

from __future__ import annotations

import math
import weakref
from contextlib import contextmanager
from typing import Any, Callable, Iterable, Iterator

import torch

from .chunks import _broadcast, _leaves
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
    tables = [
        it for layer in layers for it in (vars(layer), layer._parameters, layer._buffers, layer._modules)
    ]
    saved, changing, is_first = [dict(table.items()) for table in tables], [], rank() == 0
    for layer in layers:
        vars(layer)["_runs_chunk"], is_norm = True, "track_running_stats" in vars(layer)
        for name, buffer in layer._buffers.items() if layer.training or not is_norm else ():
            if buffer is not None:
                changing.append(buffer)
                if not (is_first or is_norm):  # backward may need these values after rank 0's have arrived
                    layer._buffers[name] = buffer.clone()
    try:
        yield changing
    finally:
        for table, before in zip(tables, saved):
            if isinstance(table, dict):  # as it is in all but a scripted layer
                table.clear()
            for name, member in before.items():
                table[name] = member


class _Call:
    """One call of a wrapped model. The first `count` ranks get a chunk of the batch."""

    anchor: torch.Tensor | None = None  # links the gathered outputs to every parameter
    inputs: list[Any]
    scale = 1  # of the gradient that a gather passes back

    def __init__(self, module: torch.nn.Module) -> None:
        self.count, self.layers = world_size(), list(module.modules())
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

    @contextmanager
    def running(self, describe: Callable[[], Any]) -> Iterator[None]:
        """Surrounds forward(). Then all ranks get rank 0's buffers, and what `describe` says on each."""
        purpose = f"a forward pass on {[tuple(tensor.size()) for tensor in self.inputs]}"
        samples = [_sample(self.parameters), _sample(self.inputs)] if self.is_checked else []
        _Job.is_idle = rank() >= self.count
        try:
            with _in_mode("each rank"), _as_replica(self.layers) as buffers, _own_randomness():
                yield
            description = describe()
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
        self.descriptions = [report[0] for report in reports[: self.count]]

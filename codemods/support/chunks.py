"""DataParallel's scatter and gather, between processes. Each is the other's backward."""

from __future__ import annotations

import io
import pickle
from typing import Any, Callable, Sequence

import torch

from .gradients import _Call, _Function
from .job import rank
from .meeting import _expect_same
from .transfers import _meet_and_gather


class _Pick(_Function):
    """From all chunks to this rank's. A rank without one repeats the first, and its result is dropped."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *chunks: torch.Tensor) -> Any:
        ctx.call, ctx.shapes = call, [tuple(chunk.shape) for chunk in chunks]
        return chunks[rank() if rank() < len(chunks) else 0].detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        purpose = f"gathering gradients of shapes {ctx.shapes}"
        _, rows = _meet_and_gather(purpose, None, [grad] * (rank() < len(ctx.shapes)), grad.device)
        parts = [row[0] for row in rows if row]
        return (None, *_Join.apply(ctx.call, parts, grad, *ctx.call.anchors))


class _Join(_Function):
    """From this rank's tensor to those of all ranks, which have been received already."""

    @staticmethod
    def forward(ctx: Any, call: _Call, parts: list[torch.Tensor], mine: torch.Tensor, *_: Any) -> Any:
        ctx.call = call
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        ctx.call.backward.begin()
        _expect_same(
            [grads[0]],
            0.1,
            "the ranks computed different losses from the same outputs. Their labels differ, or the loss "
            "draws from a random generator that they do not share.",
        )
        grad = _Pick.apply(ctx.call, *grads)
        return (None, None, grad if rank() < len(grads) else grad * 0, *[None] * len(ctx.call.anchors))


def _map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Rebuilds the containers that DataParallel looks into."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict) and value:
        return type(value)([(key, _map_tensors(function, item)) for key, item in value.items()])
    if isinstance(value, (tuple, list)) and value:
        items = [_map_tensors(function, item) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    return value


def _tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _map_tensors(found.append, value)
    return found


def _split(value: Any, count: int, dim: int) -> list[Any]:
    """Up to `count` copies of `value`, each with one chunk of every tensor."""
    tensors = _tensors_in(value)
    if any(tensor.dim() == 0 for tensor in tensors):
        raise RuntimeError("A 0-dim tensor cannot be split between GPUs. Pass it as a Python number.")
    rows = zip(*(tensor.chunk(count, dim) for tensor in tensors)) if tensors else [()] * count
    return [_refill(value, row) for row in rows]


def _refill(value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    remaining = iter(tensors)
    return _map_tensors(lambda _: next(remaining), value)


def _concatenate(outputs: Sequence[Any], dim: int) -> Any:
    first = outputs[0]
    if isinstance(first, torch.Tensor):
        return torch.stack(list(outputs)) if first.dim() == 0 else torch.cat(list(outputs), dim)
    if first is None:
        return None
    if not isinstance(first, (dict, tuple, list)) or any(len(output) != len(first) for output in outputs):
        raise TypeError(
            f"A model that returns this {type(first).__name__} cannot be split between GPUs. It must return "
            "tensors or None, alone or in tuples, lists and dicts of the same size for every chunk."
        )
    if isinstance(first, dict):
        return type(first)((key, _concatenate([output[key] for output in outputs], dim)) for key in first)
    items = [_concatenate(column, dim) for column in zip(*outputs)]
    return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)


class _Packer(pickle.Pickler):
    """Takes any picklable value apart into its tensors and a skeleton."""

    def __init__(self, value: Any) -> None:
        file = io.BytesIO()
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self.dump(value)
        self.clear_memo()
        self.skeleton = file.getvalue()

    def persistent_id(self, item: Any) -> int | None:
        if not isinstance(item, torch.Tensor):
            return None
        self.tensors.append(item)
        return len(self.tensors) - 1


class _Unpacker(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self.tensors = tensors

    def persistent_load(self, index: int) -> torch.Tensor:
        return self.tensors[index]

"""Sharded tensors, of which each rank holds only its own rows."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from .calls import _chunk_sizes
from .chunks import _Gather, _leaves, _map
from .exchange import _stop
from .job import _in_lockstep, rank
from .wrapper import _can_split

_CASTS = "to|cuda|cpu|float|double|half|bfloat16|long|int|bool|contiguous|clone|detach"
_RESHAPES = "view|reshape|flatten|squeeze|unsqueeze"
_ALONG_DIMENSIONS = "permute|transpose|softmax|log_softmax|argmax"


def _keeps_rows(name: str, args: list[Any]) -> bool:
    """Whether a method of a tensor treats each row by itself."""
    if re.fullmatch(_ALONG_DIMENSIONS, name):
        return bool(args) and (args[0] == 0 if name == "permute" else min(args) > 0)
    if name == "__getitem__":
        is_simple = isinstance(args[0], tuple) and all(isinstance(it, (slice, int)) for it in args[0])
        return is_simple and args[0][:1] == (slice(None),)
    return bool(re.fullmatch(_CASTS, name)) or (name.startswith("__") and isinstance(args[0], (int, float)))


class _Shard:
    """This rank's rows of a tensor, with the whole one's shape. Operations that mix rows gather it."""

    is_shard = True

    def __init__(self, rows: torch.Tensor, sizes: list[int], call: Any = None) -> None:
        self.rows, self.sizes, self.call = rows, sizes, call
        self.shape, self.whole = torch.Size([sum(sizes), *rows.shape[1:]]), None
        self.device, self.dtype, self.requires_grad = rows.device, rows.dtype, rows.requires_grad
        self.ndim, self.dim = rows.ndim, rows.dim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name == "data" and self.whole is None:
            return self.detach()
        is_known = re.fullmatch(f"{_CASTS}|{_RESHAPES}|{_ALONG_DIMENSIONS}", name)
        return functools.partial(self._apply, name) if is_known else getattr(gather(self), name)

    def _apply(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if self.whole is None and _keeps_rows(name, [*args, *kwargs.values()]):
            rows = getattr(self.rows, name)(*args, **kwargs)
            return self if rows is self.rows else _Shard(rows, self.sizes, self.call)
        if self.whole is None and re.fullmatch(_RESHAPES, name):
            new = getattr(self.rows.new_empty(self.shape, device="meta"), name)(*args, **kwargs)
            if new.ndim and new.numel() and len(new) % len(self) == 0 and new.dtype == self.dtype:
                sizes = [size * len(new) // len(self) for size in self.sizes]
                return _Shard(self.rows.reshape(-1, *new.shape[1:]), sizes, self.call)
        return getattr(gather(self), name)(*args, **kwargs)

    __getitem__ = functools.partialmethod(_apply, "__getitem__")
    __add__, __sub__ = functools.partialmethod(_apply, "__add__"), functools.partialmethod(_apply, "__sub__")
    __mul__, __ne__ = functools.partialmethod(_apply, "__mul__"), functools.partialmethod(_apply, "__ne__")
    __truediv__, __hash__ = functools.partialmethod(_apply, "__truediv__"), object.__hash__

    def __eq__(self, other: Any) -> Any:
        return other is not None and self._apply("__eq__", other)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*gather(args), **gather(kwargs or {}))

    def anchor(self) -> Any:
        return self.call.anchor if self.requires_grad else None


def gather(value: Any) -> Any:
    """A batch from `shards`, or a part of it, with the rows of all ranks. Anything else is left as it is."""
    if isinstance(value, _Shard):
        if value.whole is None and not _in_lockstep():
            _stop("a sharded batch was read on one rank alone. Pass it through ddp.gather first.")
        if value.whole is None:
            with torch.enable_grad():  # what is gathered for a metric may later serve a loss
                rows = value.rows[: value.sizes[rank()]]
                value.whole = _Gather.apply(rows, value.sizes, value.call, value.anchor())
        return value.whole
    if not any(isinstance(it, _Shard) for it in _leaves(value)):
        return value
    if isinstance(value, tuple):
        return _map(gather, value)
    for key in range(len(value)) if isinstance(value, list) else list(value):
        value[key] = gather(value[key])  # in place, so that it stays the same object
    return value


def run(model: Any, /, *inputs: Any, **kwargs: Any) -> Any:
    """`model(*inputs)`. A wrapped model takes this rank's rows as they are, and any other the whole batch."""
    wrapper = getattr(model, "__self__", model)
    takes_shards = _can_split() and hasattr(wrapper, "_takes_shards") and wrapper._takes_shards()
    # A gathered tensor may have been edited, and a reshaped one may be split at other rows.
    found = [it for it in _leaves((inputs, kwargs)) if isinstance(it, _Shard)]
    if not takes_shards or any(it.whole is not None or it.sizes != _chunk_sizes(len(it)) for it in found):
        inputs, kwargs = gather((inputs, kwargs))
    return model(*inputs, **kwargs)

"""tf.data pipelines, whose order and augmentations differ from one process to the next."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator

from .effects import once
from .job import _in_lockstep, rank


class _SharedStream:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return self._read(self._dataset.__iter__)

    def as_numpy_iterator(self) -> Iterator[Any]:
        return self._read(self._dataset.as_numpy_iterator)

    def _read(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        items = start() if rank() == 0 else None
        while (item := once(next, items, None)) is not None:
            yield item

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self).get("_dataset"), name)
        return functools.partial(self._derive, found) if callable(found) else found

    def _derive(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        plain = (it._dataset if isinstance(it, _SharedStream) else it for it in args)
        return shared_stream(method(*plain, **kwargs))


def shared_stream(dataset: Any) -> Any:
    """For a tf.data dataset. Rank 0 reads it, or what is made from it, and every rank gets its items."""
    is_due = _in_lockstep() and hasattr(dataset, "element_spec") and not isinstance(dataset, _SharedStream)
    return _SharedStream(dataset) if is_due else dataset

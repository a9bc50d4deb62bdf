"""A loader's batches, of which each rank loads only the chunk that DataParallel gave its GPU."""

from __future__ import annotations

import numbers
import os
import types
import weakref
import zlib
from collections import deque
from functools import partial
from itertools import islice
from typing import Any, Iterator

import torch

from .job import _Job, rank, world_size
from .loading import DataLoader
from .meeting import _meet
from .randomness import _random_states, _seed_apart, _set_random_states

_sliceable: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def _chunk_sizes(count: int) -> list[int]:
    """As torch.chunk cuts a batch. There can be fewer chunks than ranks."""
    size = -(-count // world_size())
    return [min(size, count - start) for start in range(0, count, size)]


class _Slices:
    """A batch sampler that keeps this rank's chunk. A rank without one loads the first, for nothing."""

    def __init__(self, batches: Any) -> None:
        self.batches = batches
        self.pending: deque[list[Any]] = deque()  # the whole batches that are being loaded

    def __iter__(self) -> Iterator[list[Any]]:
        self.pending.clear()
        return map(self._cut, iter(self.batches))

    def _cut(self, batch: Any) -> list[Any]:
        self.pending.append(indices := list(batch))
        sizes = _chunk_sizes(len(indices))
        start = sizes[0] * rank() if rank() < len(sizes) else 0
        return indices[start : start + sizes[0]]


def _is_fit(sizes: list[int]) -> bool:
    """A slice of one sample among larger ones would lose a dimension to squeeze()."""
    return len(sizes) == world_size() and (sizes[-1] > 1 or sizes[0] == 1)


def _can_slice(loader: Any) -> bool:
    """Another collate_fn may pad or mix the samples of a batch, so that a slice is no chunk of the whole."""
    is_plain = (
        type(loader) in (DataLoader, torch.utils.data.DataLoader)
        and loader.collate_fn is torch.utils.data.default_collate
        and not isinstance(loader.dataset, torch.utils.data.IterableDataset)
        and loader.batch_sampler is not None
        and not loader.persistent_workers  # they outlive the loop, and serve whatever else reads the loader
        and getattr(loader, "in_order", True)
        and _is_fit(_chunk_sizes(loader.batch_size or world_size()))
    )
    if is_plain and loader not in _sliceable:
        digests = set(_meet("a sharded loop", _digest_of(loader.dataset)))
        _sliceable[loader] = len(digests) == 1 and None not in digests
    return is_plain and _sliceable[loader]


def _digest_of(dataset: Any) -> int | None:
    """Of a sample of all that a dataset holds. None if it has a generator or a batching of its own."""
    pending, digest = [dataset], 0
    for value in islice(pending, 5000):
        kind = type(value)
        is_array = kind.__name__ in ("ndarray", "Tensor")
        if kind.__name__ in ("Random", "RandomState", "Generator"):
            return None
        if hasattr(kind, "__getitems__") and not kind.__module__.startswith("torch."):
            return None
        if is_array and not value.ndim:
            pending.append(value.item())
        elif isinstance(value, (str, numbers.Number, os.PathLike)):
            digest = zlib.crc32(repr(value).encode(), digest)
        elif is_array or isinstance(value, (list, tuple)):
            stride = len(value) // (2 if is_array else 16) + 1
            pending += (value[index] for index in range(0, len(value), stride))
        elif isinstance(value, dict):
            pending += islice(value.values(), 200)
        elif not isinstance(value, (type, types.ModuleType)):
            pending += getattr(value, "__dict__", {}).values()
    return digest


def _start_worker(initialise: Any, worker: int) -> None:
    """Numbers the workers of all ranks in one row, for datasets that seed themselves by that."""
    info: Any = torch.utils.data.get_worker_info()
    offset, count = rank() * info.num_workers, world_size() * info.num_workers
    for name, value in {"id": worker + offset, "seed": info.seed + offset, "num_workers": count}.items():
        object.__setattr__(info, name, value)
    if initialise is not None:
        initialise(info.id)
    _seed_apart()


def _sliced(loader: Any) -> Any:
    twin = object.__new__(torch.utils.data.DataLoader)
    vars(twin).update(vars(loader), batch_sampler=_Slices(loader.batch_sampler))
    if loader.num_workers:
        # The sampler must be read exactly as far ahead as before, since it may draw, or follow the loop.
        ahead, share = loader.prefetch_factor * loader.num_workers, -(-loader.num_workers // _Job.local_size)
        twin.num_workers = next(workers for workers in range(share, ahead + 1) if ahead % workers == 0)
        twin.prefetch_factor = ahead // twin.num_workers
        twin.worker_init_fn = partial(_start_worker, loader.worker_init_fn)
    return twin


def _slices_of(loader: Any) -> Iterator[tuple[Any, list[Any]]]:
    """This rank's slice of each batch, with the indices of the whole."""
    twin = _sliced(loader)
    batches = iter(twin)
    if not twin.num_workers:
        fetch = batches._dataset_fetcher.fetch

        def fetch_apart(indices: list[Any]) -> Any:
            shared = _random_states(gpu=False)  # which the sampler and the loop go on with
            _seed_apart(batches._base_seed, batches._num_yielded)
            try:
                return fetch(indices)
            finally:
                _set_random_states(shared)

        batches._dataset_fetcher.fetch = fetch_apart
    for batch in batches:
        yield batch, twin.batch_sampler.pending.popleft()

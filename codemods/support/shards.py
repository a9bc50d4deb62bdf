"""Loading only this rank's chunk of each batch."""

from __future__ import annotations

import functools
import os
import sys
import weakref
import zlib
from collections import deque
from itertools import chain, islice
from typing import Any, Iterator

import torch

from .calls import _chunk_sizes
from .chunks import _leaves, _map
from .exchange import _exchange, _stop
from .job import _in_lockstep, _in_mode, _Job, rank, world_size
from .randomness import _rng_state, _seed_by_rank, _set_rng_state
from .shard import _Shard

_persistent: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _digest(dataset: Any) -> int | None:
    """A checksum of some of a dataset's strings, such as file names. None if it holds a random generator."""
    found = [dataset]
    for it in islice(found, 5000):
        if type(it).__name__ in ("Random", "RandomState", "Generator"):
            return None
        held = it if isinstance(it, dict) else {} if isinstance(it, type(os)) else getattr(it, "__dict__", {})
        found += it[:: len(it) // 16 + 1] if isinstance(it, (list, tuple)) else islice(held.values(), 200)
    return zlib.crc32(repr([it for it in found if isinstance(it, (str, os.PathLike))]).encode())


def _start_worker(initialise: Any, worker: int) -> None:
    os.dup2(_Job.stdout, 1)  # only this rank loads these samples, so its workers may print
    sys.stderr = sys.stderr if rank() == 0 else sys.__stderr__
    if initialise is not None:
        initialise(worker)
    _seed_by_rank()


class _Chunks:
    """A batch sampler that keeps this rank's chunk. A rank without one loads the first, for its shape."""

    def __init__(self, batches: Any) -> None:
        self.batches, self.are_whole = batches, False
        self.loading: deque[Any] = deque()

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        self.loading.clear()
        return map(self.cut, map(list, self.batches))

    def cut(self, indices: list[Any]) -> list[Any]:
        self.loading.append((indices, _rng_state()))
        size = len(indices) if self.are_whole else _chunk_sizes(len(indices))[0]
        return indices[rank() * size : (rank() + 1) * size] or indices[:size]


class _ShardedLoader(torch.utils.data.DataLoader):  # type: ignore[type-arg]
    """Loads chunks, and yields them as batches of `_Shard`s."""

    batch_sampler: Any

    def __iter__(self) -> Any:
        return iter(functools.partial(self._next, super().__iter__()), None)

    def _next(self, batches: Iterator[Any]) -> Any:
        try:
            with _in_mode("each rank"):
                batch = next(batches, None)
        except Exception as error:
            _exchange(f"the batch of {self.batch_sampler.loading.popleft()[0][:4]}", error=error)
        if batch is None or self.batch_sampler.are_whole:
            return batch
        indices, state = self.batch_sampler.loading.popleft()
        sizes = _chunk_sizes(len(indices))

        def to_send(field: Any) -> Any:
            """Strings and labels are sent along, so that they need no gather of their own."""
            if not torch.is_tensor(field):
                return None, field
            return field.dtype, field.tolist() if field.ndim == 1 and sizes[
                0
            ] <= 256 and field.is_cpu else None

        has_drawn = not self.num_workers and state != _rng_state()
        layout = repr(_map(lambda field: getattr(field, "shape", ())[1:], batch))
        report = list(map(to_send, _leaves(batch))), has_drawn, layout
        sent, have_drawn, layouts = zip(*_exchange(f"the batch of {indices[:4]}", report))
        if any(have_drawn):  # from the generators that also shuffle
            self.batch_sampler.are_whole = True
            _set_rng_state(state)
            return self.collate_fn([self.dataset[index] for index in indices])
        if len(set(layouts)) > 1:
            _stop(
                f"the samples of a batch differ in their shapes or the order of their keys: {set(layouts)}."
            )
        columns = zip(*(fields for fields, size in zip(sent, sizes) if size))

        def join(field: Any) -> Any:
            dtypes, parts = zip(*next(columns))
            if not torch.is_tensor(field):
                return field and sum(parts[1:], parts[0])
            field = field.to(functools.reduce(torch.promote_types, dtypes))  # a chunk may hold only integers
            return _Shard(field, sizes) if parts[0] is None else field.new_tensor([*chain(*parts)])

        return _map(join, batch)


def shards(loader: Any) -> Any:
    """The loader's batches, of which this rank loads only its chunk. Read them through `run` or `gather`."""
    # Another collate_fn may pad or mix the samples of a batch, so that a part is no chunk of the whole.
    is_plain = (
        getattr(loader, "collate_fn", None) is torch.utils.data.default_collate
        and type(loader).__iter__.__qualname__ == "DataLoader.__iter__"
        and getattr(loader, "in_order", True)
        and not isinstance(loader.dataset, torch.utils.data.IterableDataset)
    )
    if not (is_plain and loader.batch_sampler is not None and world_size() > 1 and _in_lockstep()):
        return loader
    if None in (digests := _exchange("a sharded loop", _digest(loader.dataset))) or len(set(digests)) > 1:
        return loader  # every rank would draw the same noise, or the ranks see other data
    names = "pin_memory", "timeout", "generator", "persistent_workers", "multiprocessing_context"
    options = {name: getattr(loader, name) for name in names}
    if loader.num_workers:  # shared out between the ranks, and together as far ahead as before
        ahead = loader.prefetch_factor * loader.num_workers
        share = loader.num_workers / int(os.environ["LOCAL_WORLD_SIZE"])
        workers = next(count for count in range(1, ahead + 1) if count >= share and ahead % count == 0)
        options.update(num_workers=workers, prefetch_factor=ahead // workers)
        options.update(worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn))
    own = _ShardedLoader(loader.dataset, batch_sampler=_Chunks(loader.batch_sampler), **options)
    return _persistent.setdefault(loader, own) if loader.persistent_workers else own

"""The order of the samples, and the random numbers that a dataset draws for each."""

from __future__ import annotations

import json
import operator
import traceback
import zlib
from contextlib import suppress
from typing import Any, Iterator

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler
from torch.utils.data._utils import fetch

from ..hooks import Function, wrap
from . import randomness, trace
from .trace import REQUEST

_shuffles: dict[int, list[int]] = {}
"""For each size of dataset, the seeds with which a DistributedSampler has shuffled it."""


def install() -> None:
    wrap(RandomSampler, "__iter__", _record_order)
    wrap(BatchSampler, "__init__", _note_batch_size)
    wrap(DistributedSampler, "__iter__", _shard_in_the_originals_order)
    wrap(fetch._MapDatasetFetcher, "fetch", _fetch)


def _record_order(iterate: Function, sampler: Any) -> Iterator[int]:
    if len(sampler) > len(sampler.data_source):  # it may be all but endless
        yield from iterate(sampler)
        return
    order = list(iterate(sampler))
    if REQUEST["ranks"] == 1:
        trace.write("order", indices=order)
    yield from order


def _note_batch_size(initialise: Function, batches: Any, /, *args: Any, **kwargs: Any) -> None:
    initialise(batches, *args, **kwargs)
    if isinstance(batches.sampler, DistributedSampler):
        vars(batches.sampler)["_migrate_ddp_batch_size"] = batches.batch_size


def _shard_in_the_originals_order(iterate: Function, sampler: Any) -> Iterator[int]:
    """Any shuffle is as good as another, so take the original's. Padding and repeats stay as they are."""
    size = len(sampler.dataset)
    order = _originals_order(size, sampler.seed + sampler.epoch) if sampler.shuffle else list(range(size))
    if not order:
        yield from iterate(sampler)
        return
    trace.fact("sampler")
    if sampler.shuffle:
        torch.empty((), dtype=torch.int64, device="cpu").random_()  # as RandomSampler did, for its seed
    order = (order * -(-sampler.total_size // size))[: sampler.total_size]
    whole = vars(sampler).get("_migrate_ddp_batch_size", 1) * sampler.num_replicas
    for start in range(0, len(order), whole):
        batch = order[start : start + whole]
        share = len(batch) // sampler.num_replicas
        yield from batch[sampler.rank * share : (sampler.rank + 1) * share]


def _originals_order(size: int, seed: int) -> list[int]:
    seeds = _shuffles.setdefault(size, [])
    trace.write("shuffle", size=size, seed=seed)
    if seed not in seeds:
        seeds.append(seed)
    with open(REQUEST["orders"], encoding="ascii") as file:
        orders: list[list[int]] = [order for order in json.load(file) if len(order) == size]
    return orders[seeds.index(seed)] if seeds.index(seed) < len(orders) else []


class _Pinned:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        purpose = index
        with suppress(TypeError):
            purpose = operator.index(index)
        with randomness.pinned(purpose, gpu=False):
            return self._dataset[index]


def _fetch(fetch: Function, fetcher: Any, indices: Any) -> Any:
    if randomness.thread.busy:
        return fetch(fetcher, indices)
    trace.expect_progress()
    if REQUEST["pinned"] and not isinstance(fetcher.dataset, _Pinned):
        fetcher.dataset = _Pinned(fetcher.dataset)
    with randomness.watched("dataset", gpu=False) as moved:
        batch = fetch(fetcher, indices)
    if moved and not _is_a_trial():
        trace.write("fetch", samples=zlib.crc32(repr(indices).encode()), draws=repr(moved))
    return batch


def _is_a_trial() -> bool:
    """Without workers, the support file throws away a chunk that drew random numbers, and loads all."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    is_ours = any(code.co_name == "_next" and code.co_filename.endswith("ddp_support.py") for code in codes)
    return is_ours and torch.utils.data.get_worker_info() is None

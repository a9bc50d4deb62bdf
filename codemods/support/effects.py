"""Things that must happen once for the whole job."""

from __future__ import annotations

import io
import os
import pickle
from contextlib import suppress
from typing import Any, Callable

import torch

from .drift import _meet_with_equal_weights
from .job import _alone, _in_lockstep, _job, is_distributed, rank
from .meeting import _meet, _portable
from .randomness import _follow_rank_zero, _random_news, _random_states, _set_random_states


def _on_ranks(chosen: bool, action: Callable[[], Any], describe: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Runs `action` where `chosen` while the rest wait. Returns its result, and rank 0's description."""
    # Or a slow rank would see the effect early, and take another branch.
    _meet_with_equal_weights("a side effect")
    result = error = description = None
    if chosen:
        try:
            with _alone():
                result = action()
        except Exception as caught:
            error = caught
    with suppress(Exception):
        description = pickle.dumps(describe(result))
    reports = _meet("a side effect", (description, error and _portable(error), _random_news()))
    description, _, news = reports[0]
    _follow_rank_zero(news)
    for failure in (error, *(report[1] for report in reports)):
        if failure is not None:
            raise failure
    return result, description and pickle.loads(description)


def once(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` on rank 0 while the others wait. All get its result, or its exception."""
    if any(isinstance(value, (io.BytesIO, io.StringIO)) for value in (*args, *kwargs.values())):
        return function(*args, **kwargs)  # each rank has a buffer of its own to fill
    if not _in_lockstep():
        return function(*args, **kwargs) if rank() == 0 or _job.alone else None
    result, copy = _on_ranks(rank() == 0, lambda: function(*args, **kwargs), lambda result: result)
    return result if rank() == 0 else copy


def save(*args: Any, **kwargs: Any) -> None:
    """torch.save on rank 0. The file is complete before any rank goes on."""
    once(torch.save, *args, **kwargs)


def barrier() -> None:
    """Waits until every rank has come this far."""
    if _in_lockstep():
        _meet("a barrier")


def same(value: Any) -> Any:
    """Rank 0's value, for a clock reading, a listing or a decision on which all ranks must agree."""
    if not _in_lockstep():
        return value
    first = _meet("a shared value", value if rank() == 0 else None)[0]
    return value if rank() == 0 else first


def fresh_seed(chosen: Any = None) -> Any:
    """`chosen`, or in place of None a random seed that all ranks share."""
    if chosen is not None or not is_distributed():
        return chosen
    if _in_lockstep():
        return int(same(int.from_bytes(os.urandom(4), "big")))
    return int(torch.randint(2**32, (), device="cpu"))  # in a worker, torch's generator is shared already


def same_seed(seed: Any) -> Any:
    """For a seed taken from the clock or the process: one that all ranks share, also in a loader worker."""
    return fresh_seed() if is_distributed() and not _in_lockstep() else same(seed)


def main_first(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` on rank 0, then on one rank of each other node, then on the rest.

    For what downloads or caches its data: later callers find the files in place.
    """
    if not _in_lockstep():
        return function(*args, **kwargs)
    my_turn = 0 if rank() == 0 else 1 if os.environ["LOCAL_RANK"] == "0" else 2
    states = _random_states(gpu=False)

    def call() -> Any:
        _set_random_states(states)  # every rank draws what rank 0 drew
        return function(*args, **kwargs)

    results = [_on_ranks(turn == my_turn, call, lambda _: None)[0] for turn in range(3)]
    return results[my_turn]

"""Side effects and values that the whole job has once."""

from __future__ import annotations

import io
import os
import signal
import threading
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Callable, Iterator

import torch

from .exchange import _exchange
from .job import _in_lockstep, _in_mode, _Job, is_distributed, rank
from .randomness import _rng_state, _set_rng_state


def _on_own_gpu() -> dict[str, str]:
    return {f"cuda:{index}": str(_Job.device) for index in range(64)}


def barrier() -> None:
    """Waits until every rank has come this far."""
    if _in_lockstep():
        _exchange("a barrier", is_write=True)


def same(value: Any) -> Any:
    """Rank 0's value, for a clock reading, a listing or a decision on which all ranks must agree."""
    if not _in_lockstep():
        return value
    file, data = io.BytesIO(), None
    with suppress(Exception):  # such as an open file, for which the others get None
        torch.save(value if rank() == 0 else None, file)
        data = file.getvalue()
    data = _exchange("a shared value", data, is_write=True)[0]
    return value if rank() == 0 else data and torch.load(io.BytesIO(data), _on_own_gpu(), weights_only=False)


@contextmanager
def _delaying(*numbers: int) -> Iterator[None]:
    """Delays these signals until the block ends, so that they cannot cut a write short."""
    held: set[int] = set()
    with ExitStack() as cleanup:
        cleanup.callback(lambda: list(map(signal.raise_signal, held)))
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            before = signal.signal(number, lambda number, _: held.add(number))
            cleanup.callback(signal.signal, number, before or signal.SIG_DFL)
        yield


def _run_alone(chosen: bool, action: Callable[[], Any]) -> Any:
    """Runs `action` on the chosen ranks while the others wait. Its exception is raised on all."""
    barrier()  # or a slow rank would see the effect early, and take another branch
    try:
        with _in_mode("one rank"):
            result = action() if chosen else None
    except Exception as error:
        _exchange("a side effect", error=error)
    _exchange("a side effect", is_write=True)
    return result


def once(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` on rank 0 while the others wait. All get its result, or its exception."""
    if any(isinstance(value, (io.BytesIO, io.StringIO)) for value in (*args, *kwargs.values())):
        return function(*args, **kwargs)  # each rank has a buffer of its own to fill
    if not _in_lockstep():
        return function(*args, **kwargs) if rank() == 0 or _Job.mode == "one rank" else None
    return same(_run_alone(rank() == 0, _delaying(signal.SIGTERM)(lambda: function(*args, **kwargs))))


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
    """For downloads: calls `function` on rank 0, then on one rank of each other node, then on the rest."""
    if not _in_lockstep():
        return function(*args, **kwargs)
    my_turn, state = 0 if rank() == 0 else 1 if os.environ["LOCAL_RANK"] == "0" else 2, _rng_state()

    def call() -> Any:
        _set_rng_state(state)  # every rank draws what rank 0 drew
        return function(*args, **kwargs)

    return [_run_alone(turn == my_turn, call) for turn in range(3)][my_turn]

"""All ranks draw the same random numbers, except inside a replica, where each has its own."""

from __future__ import annotations

import importlib
import random
import sys
import zlib
from contextlib import contextmanager
from typing import Any, ClassVar, Iterator

import torch

from .job import rank
from .messages import _bytes_of, _tensor_of


class _Streams:
    shared: ClassVar[dict[str, Any]] = {}  # rank 0's generators, as last sent
    unchosen_seed: int | None = None  # torch's seed for as long as the program sets none
    gpu_seed: int | None = None
    gpu_state: Any = None  # this rank's own GPU generator
    gpu_history: ClassVar[dict[bytes, Any]] = {}  # lets activation checkpointing replay a forward


def _without_arrays(state: Any) -> Any:
    """NumPy's state as plain values, which compare with `==` and are quicker to send and to set."""
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _random_states(gpu: bool) -> dict[str, Any]:
    states = {"python": random.getstate(), "torch": _bytes_of(torch.get_rng_state())}
    if "numpy" in sys.modules:
        states["numpy"] = _without_arrays(sys.modules["numpy"].random.get_state(legacy=False))
    if gpu:
        states["gpu"] = _bytes_of(torch.cuda.get_rng_state())
    return states


def _random_news(gpu: bool = False) -> dict[str, Any]:
    """Those of rank 0's generators that have moved since it last sent them."""
    if rank() != 0:
        return {}
    return {name: state for name, state in _random_states(gpu).items() if _Streams.shared.get(name) != state}


def _follow_rank_zero(news: dict[str, Any], gpu: bool = False) -> None:
    _Streams.shared.update(news)
    if rank() != 0:
        _set_random_states(_Streams.shared, gpu)


def _set_random_states(states: dict[str, Any], gpu: bool = False) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(_tensor_of(states["torch"]))
    if "numpy" in states:  # which perhaps only rank 0 has imported so far
        (sys.modules.get("numpy") or importlib.import_module("numpy")).random.set_state(states["numpy"])
    if gpu:
        torch.cuda.set_rng_state(_tensor_of(states["gpu"]))


def _seed_apart(*numbers: int) -> None:
    """Seeds each CPU generator from these numbers, the rank and its own state, which a replay restores."""
    salt = hash((*numbers, rank()))
    random.seed(hash((salt, random.random())))
    torch.default_generator.manual_seed(hash((salt, zlib.crc32(_bytes_of(torch.get_rng_state())))) % 2**63)
    if "numpy" in sys.modules:
        generator = sys.modules["numpy"].random
        generator.seed(hash((salt, generator.random_sample(), 0)) % 2**32)


def _own_gpu_state(shared: bytes) -> Any:
    """DataParallel gave each GPU a generator of its own, which manual_seed seeded like the first."""
    if torch._C._current_graph_task_id() != -1 and shared in _Streams.gpu_history:
        return _Streams.gpu_history[shared]
    seed = torch.cuda.initial_seed()
    torch.cuda.manual_seed(seed)
    if seed != _Streams.gpu_seed or shared == _bytes_of(torch.cuda.get_rng_state()):
        torch.cuda.manual_seed(seed ^ rank() if seed == _Streams.unchosen_seed else seed)
        _Streams.gpu_seed, _Streams.gpu_state = seed, torch.cuda.get_rng_state()
    _Streams.gpu_history[shared] = _Streams.gpu_state
    if len(_Streams.gpu_history) > 1024:
        del _Streams.gpu_history[next(iter(_Streams.gpu_history))]
    return _Streams.gpu_state


@contextmanager
def _own_randomness(gpu: bool, idle: bool) -> Iterator[None]:
    """Gives a replica its own dropout masks and noise. `_follow_rank_zero` must come after it."""
    if rank() == 0:
        yield
        return
    _seed_apart()
    if gpu:
        torch.cuda.set_rng_state(_own_gpu_state(_bytes_of(torch.cuda.get_rng_state())))
    yield
    if gpu and not idle and torch._C._current_graph_task_id() == -1:
        _Streams.gpu_state = torch.cuda.get_rng_state()

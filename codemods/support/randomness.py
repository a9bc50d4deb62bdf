"""All ranks draw the same random numbers, except inside a replica, where each has its own."""

from __future__ import annotations

import pickle
import random
import sys
import zlib
from contextlib import contextmanager
from typing import Any, ClassVar, Iterator

import torch

from .job import rank


class _Streams:
    shared: ClassVar[dict[str, bytes]] = {}  # rank 0's generators, as last sent
    unchosen_seed: int | None = None  # torch's seed for as long as the program sets none
    gpu_seed: int | None = None
    gpu_state: Any = None  # this rank's own GPU generator
    gpu_history: ClassVar[dict[bytes, Any]] = {}  # lets activation checkpointing replay a forward


def _state_bytes(state: torch.Tensor) -> bytes:
    data = bytearray(state.numel())
    torch.frombuffer(data, dtype=torch.uint8).copy_(state)
    return bytes(data)


def _state_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _random_states(gpu: bool) -> dict[str, bytes]:
    states = {"python": pickle.dumps(random.getstate()), "torch": _state_bytes(torch.get_rng_state())}
    if "numpy" in sys.modules:
        states["numpy"] = pickle.dumps(sys.modules["numpy"].random.get_state())
    if gpu:
        states["gpu"] = _state_bytes(torch.cuda.get_rng_state())
    return states


def _random_news(gpu: bool = False) -> dict[str, bytes]:
    """Those of rank 0's generators that have moved since it last sent them."""
    if rank() != 0:
        return {}
    return {name: state for name, state in _random_states(gpu).items() if _Streams.shared.get(name) != state}


def _follow_rank_zero(news: dict[str, bytes], gpu: bool = False) -> None:
    _Streams.shared.update(news)
    if rank() != 0:
        _set_random_states(_Streams.shared, gpu)


def _set_random_states(states: dict[str, bytes], gpu: bool = False) -> None:
    random.setstate(pickle.loads(states["python"]))
    torch.set_rng_state(_state_tensor(states["torch"]))
    if "numpy" in states:
        state = pickle.loads(states["numpy"])  # imports NumPy, if only rank 0 has so far
        sys.modules["numpy"].random.set_state(state)
    if gpu:
        torch.cuda.set_rng_state(_state_tensor(states["gpu"]))


def _own_gpu_state(shared: bytes) -> Any:
    """DataParallel gave each GPU a generator of its own, which manual_seed seeded like the first."""
    if torch._C._current_graph_task_id() != -1 and shared in _Streams.gpu_history:
        return _Streams.gpu_history[shared]
    seed = torch.cuda.initial_seed()
    torch.cuda.manual_seed(seed)
    if seed != _Streams.gpu_seed or shared == _state_bytes(torch.cuda.get_rng_state()):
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
    states = _random_states(gpu)
    random.seed(zlib.crc32(states["python"], rank()))
    torch.default_generator.manual_seed(zlib.crc32(states["torch"], rank()))
    if "numpy" in states:
        sys.modules["numpy"].random.seed(zlib.crc32(states["numpy"], rank()))
    if gpu:
        torch.cuda.set_rng_state(_own_gpu_state(states["gpu"]))
    yield
    if gpu and not idle and torch._C._current_graph_task_id() == -1:
        _Streams.gpu_state = torch.cuda.get_rng_state()

"""Seeds torch. On request, random numbers depend only on the sample, or on the step and the chunk."""

from __future__ import annotations

import pickle
import random
import sys
import threading
import zlib
from contextlib import contextmanager
from typing import Any, Iterator

import torch
from torch.jit._builtins import _register_builtin
from torch.utils._device import _device_constructors

from ..hooks import Function, wrap
from .entropy import SEED
from .trace import RANK, REQUEST, Progress, fact


class _Thread(threading.local):
    outer: Any = None  # the states to go back to, while this thread's draws are pinned
    busy = 0  # inside a model or a dataset


thread = _Thread()
# Replicas are threads that share the CPU's generators, so pinned ones take turns.
_turn = threading.Lock()


def install() -> None:
    torch.default_generator.manual_seed(SEED)
    vars(torch.cuda.random)["_lazy_call"](_seed_gpus)
    for owner in (torch, torch.random):
        wrap(owner, "seed", lambda _: torch.manual_seed(SEED).initial_seed())
    _device_constructors()  # it remembers the functions that it finds now, and must find torch's own
    for name in ("rand", "randn", "rand_like", "randn_like"):
        _watch_noise(name)
    if REQUEST["pinned"]:
        wrap(threading.Condition, "wait", _wait_out_of_turn)


def _seed_gpus() -> None:
    for index, generator in enumerate(torch.cuda.default_generators):
        generator.manual_seed(SEED ^ index)


def generator_states(gpu: bool) -> dict[str, Any]:
    states = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if "numpy.random" in sys.modules:
        states["numpy"] = sys.modules["numpy.random"].get_state()
    if gpu and torch.cuda.is_initialized():
        states["gpu"] = torch.cuda.get_rng_state()
    return states


def restore(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(states["torch"])
    if "numpy" in states:
        sys.modules["numpy.random"].set_state(states["numpy"])
    if "gpu" in states:
        torch.cuda.set_rng_state(states["gpu"])


def _digests(gpu: bool) -> dict[str, int]:
    """A number for each generator, which changes when the generator is used."""
    return {
        name: zlib.crc32(bytes(state.tolist()) if isinstance(state, torch.Tensor) else pickle.dumps(state))
        for name, state in generator_states(gpu).items()
    }


def seed_for(purpose: object) -> int:
    return zlib.crc32(repr(purpose).encode())


@contextmanager
def pinned(purpose: object, gpu: bool) -> Iterator[None]:
    """Draws inside depend on `purpose` alone, and leave the program's generators as they were."""
    if thread.outer is not None:
        yield
        return
    _turn.acquire()
    thread.outer = generator_states(gpu)
    try:
        seed = seed_for(purpose)
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if "numpy" in thread.outer:
            sys.modules["numpy.random"].seed(seed)
        if "gpu" in thread.outer:
            torch.cuda.manual_seed(seed)
        yield
    finally:
        _end_turn()


def _end_turn() -> None:
    restore(thread.outer)
    thread.outer = None
    _turn.release()


def _wait_out_of_turn(wait: Function, *args: Any, **kwargs: Any) -> Any:
    """Replicas with a synchronised BatchNorm of their own wait for each other."""
    if thread.outer is None:
        return wait(*args, **kwargs)
    gpu = "gpu" in thread.outer
    mine = generator_states(gpu)
    _end_turn()
    try:
        return wait(*args, **kwargs)
    finally:
        condition = args[0]
        condition.release()  # whoever has the turn may need it
        _turn.acquire()
        condition.acquire()
        thread.outer = generator_states(gpu)
        restore(mine)


def _watch_noise(name: str) -> None:
    """Noise that the loop draws for a batch. A rank that holds a shard gets its rows of the whole."""
    fill = torch.Tensor.normal_ if name.startswith("randn") else torch.Tensor.uniform_

    def draw(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if thread.busy or not Progress.began or not result.dim() or not result.is_floating_point():
            return result
        fact("noise")
        rows = len(result)
        is_shard = REQUEST["ranks"] > 1 and rows * REQUEST["ranks"] in REQUEST["batch_sizes"]
        if REQUEST["sharded"] and (is_shard or rows in REQUEST["batch_sizes"]):
            shape = (rows * REQUEST["ranks"] if is_shard else rows, *result.shape[1:])
            generator = torch.Generator().manual_seed(seed_for((Progress.steps, name, shape)))
            whole = fill(torch.empty(shape, dtype=torch.float64, device="cpu"), generator=generator)
            result.data.copy_(whole[RANK * rows : (RANK + 1) * rows] if is_shard else whole)
        return result

    wrap(torch, name, draw)
    _register_builtin(getattr(torch, name), f"aten::{name}")


@contextmanager
def watched(place: str, gpu: bool) -> Iterator[dict[str, list[int]]]:
    """Notes whether the code inside draws. Yields what then holds the generators that moved."""
    moved: dict[str, list[int]] = {}
    before = _digests(gpu)
    thread.busy += 1
    try:
        yield moved
    finally:
        thread.busy -= 1
    after = _digests(gpu)
    moved.update({name: [state, after[name]] for name, state in before.items() if after[name] != state})
    if moved:
        fact("draws", place=place)

"""Random numbers: all ranks share one RNG state, except while each runs its own chunk."""

from __future__ import annotations

import pickle
import random
import sys
import zlib
from contextlib import contextmanager
from typing import Any, Iterator

import torch

from .job import _Job, rank


def _rng_state() -> bytes:
    """The state of Python's, torch's and NumPy's generators on the CPU."""
    numpy_state = sys.modules["numpy"].random.get_state()
    return pickle.dumps((random.getstate(), torch.get_rng_state().numpy(), numpy_state))


def _set_rng_state(state: bytes) -> None:
    python_state, torch_state, numpy_state = pickle.loads(state)
    random.setstate(python_state)
    torch.set_rng_state(torch.from_numpy(torch_state))
    sys.modules["numpy"].random.set_state(numpy_state)


def _seed_by_rank() -> None:
    seed = zlib.crc32(_rng_state(), rank())
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    sys.modules["numpy"].random.seed(seed)


class _GpuRng:
    """This GPU's own RNG state, for forward(). Other code draws from rank 0's, as under DataParallel."""

    default_seed = seed = -1
    state: Any = None


def _own_gpu_state() -> Any:
    shared, seed = torch.cuda.get_rng_state(), torch.cuda.initial_seed()
    own_seed = seed ^ rank() if seed == _GpuRng.default_seed else seed
    fresh = torch.Generator(_Job.device).manual_seed(own_seed).get_state()
    if seed != _GpuRng.seed or shared.equal(fresh):  # the script has called manual_seed()
        _GpuRng.seed, _GpuRng.state = seed, fresh
    return _GpuRng.state


@contextmanager
def _own_randomness() -> Iterator[None]:
    """Gives this rank its own dropout masks and noise until the next exchange."""
    state = _own_gpu_state() if rank() != 0 and _Job.device.type == "cuda" else None
    if state is not None and not state.equal(torch.cuda.get_rng_state()):
        torch.cuda.set_rng_state(state)
    if rank() != 0:
        _seed_by_rank()
    yield
    if state is not None and not _Job.is_idle:
        _GpuRng.state = torch.cuda.get_rng_state()

"""Saving and restoring the random state of every GPU, of which each rank has one."""

from __future__ import annotations

from typing import Any

import torch

from .job import _in_lockstep, is_distributed, rank
from .meeting import _meet
from .messages import _bytes_of, _tensor_of
from .randomness import _own_gpu_state, _Streams


def get_rng_state_all() -> list[torch.Tensor]:
    """torch.cuda.get_rng_state_all, with one state for each rank under torchrun."""
    if not (_in_lockstep() and torch.cuda.is_available()):
        return torch.cuda.get_rng_state_all()
    shared = own = torch.cuda.get_rng_state()
    if rank() != 0:
        own = _own_gpu_state(_bytes_of(shared))
        torch.cuda.set_rng_state(shared)
    return list(map(_tensor_of, _meet("reading the GPUs' generators", _bytes_of(own))))


def get_rng_state(device: int) -> torch.Tensor:
    """torch.cuda.get_rng_state, where a GPU's number is that of a rank under torchrun."""
    return get_rng_state_all()[device] if is_distributed() else torch.cuda.get_rng_state(device)


def set_rng_state(new_state: torch.Tensor, device: int) -> None:
    """torch.cuda.set_rng_state. Outside its replica, every rank draws what the first GPU drew."""
    if not is_distributed() or device == 0:
        torch.cuda.set_rng_state(new_state, device)
    elif device == rank():
        _Streams.gpu_seed, _Streams.gpu_state = torch.cuda.initial_seed(), new_state.clone()


def set_rng_state_all(new_states: Any) -> None:
    """torch.cuda.set_rng_state_all, which under torchrun gives each rank its own."""
    for device, state in enumerate(new_states):
        set_rng_state(state, device)

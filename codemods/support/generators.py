"""Saving and restoring the random state of every GPU, of which each rank has one."""

from __future__ import annotations

from typing import Any

import torch

from .exchange import _exchange
from .job import _in_lockstep, is_distributed, rank
from .randomness import _GpuRng, _own_gpu_state


def get_rng_state_all() -> list[torch.Tensor]:
    """torch.cuda.get_rng_state_all, with one state for each rank under torchrun."""
    if not (_in_lockstep() and torch.cuda.is_available()):
        return torch.cuda.get_rng_state_all()
    return _exchange("the GPUs' generators", torch.cuda.get_rng_state() if rank() == 0 else _own_gpu_state())


def get_rng_state(device: int) -> torch.Tensor:
    """torch.cuda.get_rng_state, where a GPU's number is that of a rank under torchrun."""
    return get_rng_state_all()[device] if is_distributed() else torch.cuda.get_rng_state(device)


def set_rng_state(new_state: torch.Tensor, device: int) -> None:
    """torch.cuda.set_rng_state. Outside its replica, every rank draws what the first GPU drew."""
    if not is_distributed():
        torch.cuda.set_rng_state(new_state, device)
    elif device == 0:
        torch.cuda.set_rng_state(new_state)
    elif device == rank():
        _GpuRng.seed, _GpuRng.state = torch.cuda.initial_seed(), new_state.clone()


def set_rng_state_all(new_states: Any) -> None:
    """torch.cuda.set_rng_state_all, which under torchrun gives each rank its own."""
    for device, state in enumerate(new_states):
        set_rng_state(state, device)

"""The collective through which ranks wait for each other, and notice one that has strayed."""

from __future__ import annotations

import os
import pickle
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .job import _Job, rank, world_size
from .randomness import _rng_state, _set_rng_state


def _stop(reason: str) -> NoReturn:
    """Ends this rank, and through torchrun all of them, even under `except Exception`."""
    os.write(2, f"ddp_support: rank {rank()} stopped: {reason}\n".encode())
    if _Job.stopped:  # a bare `except:` swallowed the first attempt
        os._exit(1)
    _Job.stopped = True
    raise BaseException("stopped here")


def _exchange(purpose: str, value: Any = None, error: Exception | None = None) -> list[Any]:
    """Returns every rank's value, or raises any rank's error. All ranks go on with rank 0's RNG state."""
    if _Job.stopped:
        _stop("the script carried on after it was stopped.")
    try:
        sent = pickle.loads(pickle.dumps(error))
    except Exception:
        sent = RuntimeError(repr(error))
    gpu_state = torch.cuda.get_rng_state().numpy() if _Job.device.type == "cuda" else b""
    pending, _Job.pending = _Job.pending, []
    reports: list[Any] = [(purpose, value, sent, pending, _rng_state(), bytes(gpu_state))] * world_size()
    try:
        with torch.inference_mode(False):
            dist.all_gather_object(reports, reports[0], _Job.groups["cpu"])
    except RuntimeError:
        _stop(f"another rank failed or finished while this one waited for {purpose}.")
    purposes, values, errors, calls, states, gpu_states = zip(*reports)
    if len(set(purposes)) > 1:
        _stop(f"the ranks took different paths through the program, and came to {list(purposes)}.")
    if states[rank()] != states[0]:
        _set_rng_state(states[0])
    if len(set(gpu_states)) > 1:  # on rank 0 too, or cuDNN would reseed its RNNs on the others alone
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(gpu_states[0]), dtype=torch.uint8))
    for function, argument in dict.fromkeys(call for own in calls for call in own):
        function(argument)
    if any(errors):
        try:
            raise error or next(filter(None, errors))
        finally:
            del error, errors, reports  # a cycle would keep the failed step's activations alive
    return list(values)

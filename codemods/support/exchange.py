"""The collective through which ranks wait for each other, and notice one that has strayed."""

from __future__ import annotations

import os
import pickle
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .job import _Job, _own_error, rank, world_size
from .randomness import _rng_state, _set_rng_state


def _stop(reason: str) -> NoReturn:
    """Ends this rank, and through torchrun all of them, even under `except Exception`."""
    os.write(2, f"ddp_support: rank {rank()} stopped: {reason}\n".encode())
    if _Job.stopped:  # a bare `except:` swallowed the first attempt
        os._exit(1)
    _Job.stopped = True
    raise BaseException("stopped here")


def _exchange(purpose: str, value: Any = None, error: Any = None, kind: str = "") -> list[Any]:
    """Returns every rank's value, or raises any rank's error. Rank 0 can do one of the kind "write" alone."""
    own, was_alone = error or _own_error(), _Job.is_alone
    if own is not None:
        own._is_shared = True
    try:
        reports = _all_gather((purpose, value, _portable(own), error is not None), kind != "check")
        purposes, values, errors, are_raised = zip(*reports)
        if any(are_raised):
            raise error or errors[are_raised.index(True)]
        if any(errors) and own is None:  # a rank has come here from an `except` or a `finally`
            raise next(filter(None, errors))
        if any(errors) and not all(errors):  # the others are raising it now, and will follow
            return _exchange(purpose, value, kind=kind)
    finally:
        error = own = errors = reports = None  # type: ignore[assignment]  # or a cycle keeps activations alive
    if _Job.is_alone and (kind, rank()) != ("write", 0):
        reason = f"another rank failed or finished while this one waited for {purpose}."
        raise _stop(reason) if was_alone else RuntimeError(reason)  # the script may catch it, and save
    if len(set(purposes)) > 1:
        _stop(f"the ranks took different paths through the program, and came to {list(purposes)}.")
    return list(values)


def _portable(error: Any) -> Any:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        stand_in: Any = RuntimeError(repr(error))
        stand_in._is_shared = True
        return stand_in


def _all_gather_object(item: Any) -> list[Any]:
    """torch's takes two collectives. This takes one for what fits in 16 kB, as a step's messages do."""
    data, room = pickle.dumps(item), 2**14
    while True:
        mine = torch.frombuffer(
            bytearray((len(data).to_bytes(8, "big") + data)[:room].ljust(room)), dtype=torch.uint8
        )
        dist.all_gather(
            parts := [torch.empty_like(mine) for _ in range(world_size())], mine, _Job.groups["cpu"]
        )
        messages = [part.numpy().tobytes() for part in parts]
        if (needed := 8 + max(int.from_bytes(it[:8], "big") for it in messages)) <= room:
            return [pickle.loads(it[8:]) for it in messages]
        room = needed


def _all_gather(report: Any, aligns: bool) -> list[Any]:
    """Every rank's report, or this one's once another has gone. `aligns` hands out rank 0's RNG state."""
    if _Job.stopped:
        _stop("the script carried on after it was stopped.")
    gpu_state = torch.cuda.get_rng_state().numpy() if _Job.device.type == "cuda" else b""
    pending, _Job.pending = (_Job.pending, []) if aligns else ([], _Job.pending)
    gathered: list[Any] = [(report, pending, aligns and _rng_state(), bytes(gpu_state))] * world_size()
    try:
        with torch.inference_mode(False):
            gathered = gathered if _Job.is_alone else _all_gather_object(gathered[0])
    except RuntimeError:
        _Job.is_alone = True
    reports, calls, states, gpu_states = zip(*gathered)
    if all(states) and states[rank()] != states[0]:
        _set_rng_state(states[0])
    if all(states) and len(set(gpu_states)) > 1:  # on rank 0 too, or cuDNN reseeds its RNNs on the others
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(gpu_states[0]), dtype=torch.uint8))
    for function, argument in dict.fromkeys(call for own in calls for call in own):
        function(argument)
    return list(reports)


def _look_for_errors(purpose: str) -> None:
    """Comes before a collective that would hang if a rank had run out of memory on its way there."""
    if _Job.shares_errors:
        _exchange(purpose, kind="check")

"""Keeping the ranks in step: one small collective that also shares errors and the RNG state."""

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


def _exchange(
    purpose: str, value: Any = None, error: Any = None, sync_rng: bool = True, is_write: bool = False
) -> list[Any]:
    """Returns every rank's value, after checking that all ranks have come here for the same purpose.

    An `error` that any rank passes is raised on all. So is one that a rank is handling in an `except` block.
    """
    own, had_lost_rank = error or _own_error(), _Job.has_lost_rank
    if own is not None:
        own._is_shared = True
    try:
        report = purpose, value, _picklable(own), error is not None
        purposes, values, errors, are_passed = zip(*_all_gather(report, sync_rng))
        if any(are_passed):
            raise error or errors[are_passed.index(True)]
        if any(errors) and own is None:
            raise next(filter(None, errors))
        if any(errors) and not all(errors):  # the others are raising it now, and will come here next
            return _exchange(purpose, value, None, sync_rng, is_write)
    finally:
        error = own = errors = report = None  # type: ignore[assignment]  # or a cycle keeps activations alive
    if _Job.has_lost_rank and not (is_write and rank() == 0):  # rank 0 may still save
        reason = f"another rank failed or finished while this one waited for {purpose}."
        raise _stop(reason) if had_lost_rank else RuntimeError(reason)
    if len(set(purposes)) > 1:
        _stop(f"the ranks took different paths through the program, and came to {list(purposes)}.")
    return list(values)


def _picklable(error: Any) -> Any:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        stand_in: Any = RuntimeError(repr(error))
        stand_in._is_shared = True
        return stand_in


def _all_gather_object(item: Any, size: int = 2**14) -> list[Any]:
    """Like torch's, but with one collective in place of two if every rank's item fits in `size` bytes."""
    data = pickle.dumps(item)
    padded = bytearray((len(data).to_bytes(8, "big") + data)[:size].ljust(size))
    mine = torch.frombuffer(padded, dtype=torch.uint8)
    parts = [torch.empty_like(mine) for _ in range(world_size())]
    # Kept, or gloo's thread takes the GIL to free it, which can hang a worker that is forked just then.
    _Job.work = dist.all_gather(parts, mine, _Job.groups["cpu"], async_op=True)
    _Job.work.wait()
    messages = [part.numpy().tobytes() for part in parts]
    needed = 8 + max(int.from_bytes(it[:8], "big") for it in messages)
    return [pickle.loads(it[8:]) for it in messages] if needed <= size else _all_gather_object(item, needed)


def _all_gather(report: Any, sync_rng: bool) -> list[Any]:
    """Every rank's report. With `sync_rng`, all ranks take rank 0's RNG state and make the pending calls."""
    if _Job.stopped:
        _stop("the script carried on after it was stopped.")
    pending, state, gpu_state = [], b"", b""
    if sync_rng:
        pending, state, _Job.pending = _Job.pending, _rng_state(), []
        gpu_state = torch.cuda.get_rng_state().numpy().tobytes() if _Job.device.type == "cuda" else b""
    gathered: list[Any] = [(report, pending, state, gpu_state)] * world_size()  # stays so if a rank is lost
    try:
        with torch.inference_mode(False):
            gathered = gathered if _Job.has_lost_rank else _all_gather_object(gathered[0])
    except RuntimeError:
        _Job.has_lost_rank = True
    reports, calls, states, gpu_states = zip(*gathered)
    if all(states) and state != states[0]:
        _set_rng_state(states[0])
    if all(states) and len(set(gpu_states)) > 1:  # on rank 0 too, or cuDNN reseeds its RNNs on the others
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(gpu_states[0]), dtype=torch.uint8))
    for function, argument in dict.fromkeys(call for own in calls for call in own):
        function(argument)
    return list(reports)


def _look_for_errors(purpose: str) -> None:
    """Comes before a collective that would hang if a rank had run out of memory on its way there."""
    if _Job.shares_errors:
        _exchange(purpose, sync_rng=False)

"""Compares what two runs gave to torch.save."""

import os
import re
from collections.abc import Iterator, Sequence

from migrate_ddp.results import Difference
from migrate_ddp.verify.distances import Tolerance, distance
from migrate_ddp.verify.training import batches
from migrate_ddp.verify.training.texts import kind_of_file
from migrate_ddp.verify.training.traces import Event, Trace
from migrate_ddp.wording import some

_PREFIX = "The wrapper's `module.` prefix was added or dropped, so old and new checkpoints do not mix."
_DECISION = "The choice of the best checkpoint rests on one rank's samples, or on another schedule."
_STRICT = "The model's state_dict has changed, so old and new checkpoints do not load with strict=True."
_OF_THE_BRANCH = re.compile(r"\bddp_support\.|^torch\.nn\.parallel\.distributed\.|^torch\.distributed\.")
_FINE = 1e-3


def differences(
    original: Trace, branch: Trace, repeats: Sequence[Trace], precision: float | None
) -> Iterator[Difference]:
    expected, found, *repeated = map(_by_file_and_step, (original, branch, *repeats))
    is_sharded = batches.is_sharded(original, branch)
    for key, event in expected.items():
        old = {
            entry: it if _is_compared(entry, it, precision, is_sharded) else None
            for entry, it in event["contents"].items()
        }
        again = [it[key]["contents"] for it in repeated if key in it]
        tolerance = None if precision is None else Tolerance.measured(old, again, precision)
        if key in found and (
            fault := _needs_branch(event, found[key])
            or _fault(old, found[key]["contents"], tolerance)
            or _does_not_fit(event["contents"], found[key]["contents"])
        ):
            yield Difference("file", event["step"], original.relative(event["path"]), *fault)
            return
    last, last_found, *last_repeated = (dict(it.keys()) for it in (expected, found, *repeated))
    for name, step in last.items() if precision and precision <= _FINE else ():
        if last_found.get(name, step) != step and all(it.get(name) == step for it in last_repeated):
            detail = (
                f"It was last saved after step {last_found[name]}, and in the original after step {step}."
            )
            subject = original.relative(expected[name, step]["path"])
            yield Difference("file", min(step, last_found[name]), subject, detail, _DECISION)
            return


def _is_compared(entry: str, sketch: Event | None, precision: float | None, is_sharded: bool) -> bool:
    """Scalars need close runs, since one flipped prediction moves them. Rank 0 may save its own loss."""
    if not sketch or (sketch["eps"] and sketch["shape"]):
        return True
    is_own = is_sharded and re.search("loss|train", entry, re.I) and not re.search("val|test", entry, re.I)
    return precision is not None and precision <= _FINE and not is_own


def _by_file_and_step(trace: Trace) -> dict[tuple[str, int], Event]:
    return {(kind_of_file(os.path.basename(it["path"])), it["step"]): it for it in trace.first.all("save")}


def _needs_branch(old: Event, new: Event) -> tuple[str, str] | None:
    added = [name for name in new["classes"] if name not in old["classes"] and _OF_THE_BRANCH.search(name)]
    if added and old["pickle"]:
        cause = "A whole model is saved with its wrapper. Save `model.module` or a state_dict."
        wrapper = next((name for name in added if name.endswith("Parallel")), added[0])
        return f"It holds a pickled {wrapper}, which the original cannot load.", cause
    return None


def _does_not_fit(old: Event, new: Event) -> tuple[str, str] | None:
    """What `load_state_dict` refuses, however far the values have drifted."""
    tensors = {entry: it["shape"] for entry, it in old.items() if it and it["shape"]}
    for entry, shape in tensors.items():
        if new[entry] and new[entry]["shape"] != shape and _is_in_state_dict(entry):
            return f"Its {entry} has the shape {new[entry]['shape']}, and had {shape}.", _STRICT
    state_dicts = {entry.rpartition("/")[0] for entry in tensors if _is_in_state_dict(entry)}
    if added := [entry for entry in new if entry not in old and entry.rpartition("/")[0] in state_dicts]:
        return f"It also has {some(added, 2)}.", _STRICT
    return None


def _is_in_state_dict(entry: str) -> bool:
    return bool(re.search(r"(^|[./])(weight|bias)\w*$|\.\w+$", entry))


def _fault(old: Event, new: Event, tolerance: Tolerance | None) -> tuple[str, str] | None:
    if lost := [entry for entry in old if entry not in new]:
        if added := [entry for entry in new if entry not in old]:
            return f"It lacks {some(lost, 2)}, and has {some(added, 2)} instead.", _PREFIX
        return f"It lacks {some(lost, 2)}.", ""
    if longer := [entry for entry in new if entry not in old and entry.rpartition("/")[2].isdigit()]:
        return f"It has more items: {some(longer, 2)}.", ""
    for entry, it in old.items():
        if tolerance and it and distance(it, new[entry]) > tolerance.allows(entry, it):
            return f"Its {entry} holds other values.", "It is saved from another model, or at another moment."
    return None

"""Compares what two runs gave to torch.save."""

import os
from collections.abc import Iterator, Sequence

from migrate_ddp.report.model import Difference
from migrate_ddp.report.wording import some
from migrate_ddp.verify.tensors import Tolerance, distance
from migrate_ddp.verify.training.texts import kind_of_file
from migrate_ddp.verify.training.traces import Event, Trace

_PREFIX = "The wrapper's `module.` prefix was added or dropped, so old and new checkpoints do not mix."


def differences(
    original: Trace, branch: Trace, repeats: Sequence[Trace], precision: float | None
) -> Iterator[Difference]:
    found, *repeated = map(_by_file_and_step, (branch, *repeats))
    for key, event in _by_file_and_step(original).items():
        old = event["contents"]
        again = [it[key]["contents"] for it in repeated if key in it]
        tolerance = None if precision is None else Tolerance.measured(old, again, precision)
        if key in found and (fault := _fault(old, found[key]["contents"], tolerance)):
            yield Difference("file", event["step"], original.relative(event["path"]), *fault)
            return


def _by_file_and_step(trace: Trace) -> dict[tuple[str, int], Event]:
    return {(kind_of_file(os.path.basename(it["path"])), it["step"]): it for it in trace.first.all("save")}


def _fault(old: Event, new: Event, tolerance: Tolerance | None) -> tuple[str, str] | None:
    if lost := [entry for entry in old if entry not in new]:
        if added := [entry for entry in new if entry not in old]:
            return f"It lacks {some(lost, 2)}, and has {some(added, 2)} instead.", _PREFIX
        return f"It lacks {some(lost, 2)}.", ""
    for entry, it in old.items():
        if tolerance and it and it["eps"] and distance(it, new[entry]) > tolerance.allows(entry, it):
            return f"Its {entry} holds other values.", "It is saved from another model, or at another moment."
    return None

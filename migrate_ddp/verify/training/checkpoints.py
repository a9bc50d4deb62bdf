"""Compares what two runs gave to torch.save."""

import os
from collections.abc import Iterator

from migrate_ddp.report.model import Difference
from migrate_ddp.report.wording import some
from migrate_ddp.verify.tensors import Tolerance, distance, length
from migrate_ddp.verify.training.texts import kind_of_file
from migrate_ddp.verify.training.traces import Event, Trace

_PREFIX = "The wrapper's `module.` prefix was added or dropped, so old and new checkpoints do not mix."
# A tensor this much shorter than its neighbours may be all rounding, like a bias before BatchNorm.
_NEGLIGIBLE = 1e-3


def differences(original: Trace, branch: Trace, precision: float | None) -> Iterator[Difference]:
    found = _by_file_and_step(branch)
    for key, event in _by_file_and_step(original).items():
        if key in found and (fault := _fault(event["contents"], found[key]["contents"], precision)):
            yield Difference("file", event["step"], original.relative(event["path"]), *fault)
            return


def _by_file_and_step(trace: Trace) -> dict[tuple[str, int], Event]:
    return {(kind_of_file(os.path.basename(it["path"])), it["step"]): it for it in trace.first.all("save")}


def _fault(old: Event, new: Event, precision: float | None) -> tuple[str, str] | None:
    if lost := [entry for entry in old if entry not in new]:
        if added := [entry for entry in new if entry not in old]:
            return f"It lacks {some(lost, 2)}, and has {some(added, 2)} instead.", _PREFIX
        return f"It lacks {some(lost, 2)}.", ""
    if precision is None:
        return None
    tensors = {entry: it for entry, it in old.items() if it and it["eps"] and new[entry]}
    least = _NEGLIGIBLE * max(map(length, tensors.values()), default=0)
    for entry, it in tensors.items():
        if length(it) > least and distance(it, new[entry]) > Tolerance(precision, {}).allows(entry, it):
            return f"Its {entry} holds other values.", "It is saved from another model, or at another moment."
    return None

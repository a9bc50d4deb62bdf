"""Compares the models' inputs and outputs, however a batch was split between the ranks."""

import math
from collections.abc import Iterable, Sequence

from migrate_ddp.verify.distances import rounding
from migrate_ddp.verify.training.traces import Event, Trace

Totals = tuple[float, ...]
"""The number of values in some tensors, the sum of their sizes and the sum of their squares."""

Calls = Sequence[Sequence[Event]]
"""The calls of a model on each rank."""

SAME_ON_EVERY_RANK = (
    "Every rank was given the same samples.",
    "The sampler ignores the rank, or the data is drawn at random and the ranks have the same seed.",
)
_CLOSE = 1e-4


def calls(trace: Trace, step: int, training: bool, model: str = "") -> list[list[Event]]:
    """For each rank, its calls of a model on the way to `step`, which counts from 1."""
    return [
        [
            call
            for call in (rank.calls[step - 1] if step <= len(rank.calls) else [])
            if call["training"] == training and call["inputs"] and model in ("", call["model"])
        ]
        for rank in trace.ranks
    ]


def _sum(parts: Iterable[Sequence[float]]) -> Totals:
    return tuple(map(sum, zip((0, 0, 0), *parts, strict=True)))


def readings(ranks: Calls, side: str = "inputs") -> list[Totals]:
    """The ranks may hold shards, each the whole, or some calls of either kind."""
    parts = [[tuple(call[side]) for call in rank if call[side]] for rank in ranks]
    everything = [part for rank in parts for part in rank]
    unshared = [
        part
        for index, rank in enumerate(parts)
        for part in rank
        if all(part not in it for it in parts[:index])
    ]
    return [_sum(everything), _sum(parts[0]), _sum(unshared)]


def agree(original: Calls, branch: Calls, side: str = "inputs", precision: float = _CLOSE) -> bool:
    expected = readings(original, side)[0]
    return not all(map(math.isfinite, expected)) or any(
        all(math.isclose(a, b, rel_tol=precision) for a, b in zip(expected, found, strict=True))
        for found in readings(branch, side)
    )


def samples(ranks: Calls) -> int:
    return sum(call["shape"][0] for rank in ranks for call in rank if call["shape"])


def is_sharded(original: Trace, branch: Trace) -> bool:
    """Whether each rank is handed only a part of a batch, as in the textbook."""
    first = [
        next((it for it in trace.first.all("call") if it["inputs"]), None) for trace in (original, branch)
    ]
    trained = [calls(trace, 1, training=True)[0] for trace in (original, branch)]
    old, new = (it[-1] for it in trained) if all(trained) else first
    return bool(old and new and new["inputs"][0] < old["inputs"][0])


def sharded_places(original: Trace, branch: Trace) -> tuple[str, ...]:
    """The lines at which a model was trained on a part of the original's batch, on rank 0."""
    steps = range(1, len(branch.first.steps) + 1)
    sides = ((calls(trace, step, True)[0] for trace in (original, branch)) for step in steps)
    pairs = (pair for side in sides for pair in zip(*side, strict=False))
    places = (new["place"] for old, new in pairs if new["inputs"][0] < old["inputs"][0])
    return tuple(dict.fromkeys(f"{branch.relative(file)}:{line}" for file, line in places))


def sizes(trace: Trace) -> tuple[int, ...]:
    return tuple({call["shape"][0] for call in trace.first.all("call") if call["shape"] and call["training"]})


def misshared(original: Trace, branch: Trace, step: int) -> tuple[str, str] | None:
    """How a step's batch was split wrongly, and the likely cause."""
    expected, found = calls(original, step, True), calls(branch, step, True)
    if any(expected) and not any(found) and any(calls(branch, step, False)):
        return "The model was called in eval mode.", "model.train() is not called, or not on every rank."
    if not any(found):
        return None
    size, sizes = readings(expected)[0][0], [readings([rank])[0][0] for rank in found]
    are_alike = len(found) > 1 and agree(found[:1], found[-1:])
    counts = f"The ranks were given {samples(found)} samples in all, and the original {samples(expected)}."
    if len(found) > 1 and set(sizes) == {size} and not are_alike:
        return counts, "The batch size was not divided between the ranks, or their whole batches differ."
    if are_alike and sizes[0] < size and not agree(expected, found):
        return SAME_ON_EVERY_RANK
    if size in (reading[0] for reading in readings(found)):
        return None
    shapes = [{tuple(call["shape"][1:]) for rank in side for call in rank} for side in (expected, found)]
    if samples(expected) == samples(found) and shapes[0] != shapes[1]:
        return (
            "The samples have other shapes than the original's.",
            "Each rank pads to its own longest sample.",
        )
    return (
        counts,
        "DistributedSampler pads or drops samples to even out a last batch, or the batch size changed.",
    )


def _evaluated(trace: Trace, step: int) -> list[str]:
    return list(dict.fromkeys(call["model"] for call in calls(trace, step, False)[0]))


def different_sample_count(original: Trace, branch: Trace, step: int) -> tuple[str, str] | None:
    """A model that was evaluated on more or fewer samples on the way to `step`, and by how much."""
    for model in _evaluated(original, step):
        expected, found = calls(original, step, False, model), calls(branch, step, False, model)
        if not any(found):  # it may be called through another module now
            expected, found = calls(original, step, False), calls(branch, step, False)
        counts = [samples(found), samples(found[:1])]
        by_size = readings(expected)[0][0] in (reading[0] for reading in readings(found))
        if not by_size and samples(expected) not in counts:
            return model, f"It was evaluated on {counts[0]} samples over all ranks, not {samples(expected)}."
    return None


def different_outputs(original: Trace, branch: Trace, step: int, precision: float) -> str:
    """A model whose outputs in evaluation differ, on the way to `step`."""
    for model in _evaluated(original, step):
        expected, found = calls(original, step, False, model), calls(branch, step, False, model)
        allowed = max(10 * precision, *(rounding(call["eps"]) for call in expected[0]))
        # Outputs can only be added up if there are as many: a loss per replica or per rank is one number.
        comparable = readings(expected, "outputs")[0][0] in (it[0] for it in readings(found, "outputs"))
        if comparable and not agree(expected, found, "outputs", allowed):
            return model
    return ""

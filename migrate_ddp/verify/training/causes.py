"""The likely cause of a difference, from what else was seen at that step."""

import math

from migrate_ddp.verify.distances import Sketches, length, values_of
from migrate_ddp.verify.training import batches
from migrate_ddp.verify.training.traces import Event, Trace

UNSYNCHRONISED = (
    "Its gradient is not averaged: it lies outside the DDP wrapper, the model is called through .module or "
    "under no_sync(), or one rank changes it or skips a step."
)
START = "It starts from other weights: another seed, other draws before it is built, or another file."
BUFFER = "BatchNorm's statistics are kept otherwise, or forward() changes this buffer on another rank than 0."


def of_batches(branch: Trace) -> str:
    seeds = [(it["size"], it["seed"]) for it in branch.first.all("shuffle")]
    if len(set(seeds)) < len(seeds):
        return "Every epoch has the same order: sampler.set_epoch() is not called."
    return (
        "The samples are shuffled, split or transformed otherwise, or a step such as mixup now mixes only "
        "within a rank."
    )


def _common_factor(original: Sketches, branch: Sketches) -> float | None:
    pairs = [
        pair
        for name, sketch in original.items()
        for pair in zip(values_of(sketch), values_of(branch.get(name), sketch), strict=False)
    ]
    square = sum(a * a for a, _ in pairs)
    factor = sum(a * b for a, b in pairs) / square if square else math.nan
    rest = math.hypot(*(b - factor * a for a, b in pairs))
    return factor if rest <= 1e-3 * abs(factor - 1) * math.sqrt(square) else None


def of_gradients(
    original: Trace, branch: Trace, step: int, wrong: Sketches, found: Sketches, same_loss: bool
) -> str:
    factor = _common_factor(wrong, found)
    if factor == 0:
        return "It gets no gradient: it is frozen, detached or unused, or zero_grad() comes too early."
    if factor is not None:
        return (
            f"The gradient is {factor:.4g} times the original's. DDP averages over the ranks, so a summed or "
            "gathered loss must be multiplied by their number, and a mean must not."
        )
    if not batches.agree(batches.calls(original, step, True), batches.calls(branch, step, True), "outputs"):
        return (
            "The model returns something else for the same batch: other BatchNorm statistics (SyncBatchNorm "
            "or eval mode), other dropout, or a changed forward()."
        )
    if not same_loss:
        return (
            "The labels differ, or the loss is not a mean over single samples, so that the ranks' losses do "
            "not average to it. Class weights, ignore_index, masks and contrastive terms do that."
        )
    return (
        "The loss is the same, so the backward pass differs: clipping before the average, a gather without "
        "gradients, or gradients that are not cleared or not averaged."
    )


def of_update(name: str, original: Event, branch: Event) -> str:
    for expected, found in zip(original["settings"] or (), branch["settings"] or (), strict=False):
        for key in expected.keys() & found.keys():
            if expected[key] != found[key]:
                return f"The optimizer's {key} is {found[key]}, and was {expected[key]}."
    gradient = original["gradients"].get(name)
    if gradient and not length(gradient) and not branch["gradients"].get(name):
        return (
            "It is unused in this step. DataParallel gave it a zero gradient, so weight decay and momentum "
            "moved it. DDP leaves the gradient None."
        )
    if name not in original["gradients"]:
        return "It is changed outside this optimizer, as in a moving average, and in another way than before."
    return "The gradients agree, so the update differs: another optimizer, learning rate or optimizer state."

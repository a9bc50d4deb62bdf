"""Chooses how far the runs of a comparison are cut down."""

from dataclasses import replace

from migrate_ddp.project.settings import Settings
from migrate_ddp.verify.training import missing, reference
from migrate_ddp.verify.training.conversion import is_by_tool
from migrate_ddp.verify.training.reference import Reference
from migrate_ddp.verify.training.runs import Runner

_STEP_BUDGET = 8
"""The CPU seconds after which the original stops, if its command was found and not given."""
_FRAGILE = ("loader_batch_size", "image_size")
"""A script may use the size that these replace in another place too."""


def shortened(runner: Runner, base: str, commit: str) -> tuple[Runner, Reference]:
    """The runner for all further runs, and its reference. A cut is undone if the original runs worse."""
    if runner.is_settled:
        return runner, reference.find(runner, base, commit)
    limits = _limits(runner, commit) if runner.sandbox.settings.shorten else {}
    if runner.budget:
        has_own_steps = runner.sandbox.settings.steps != Settings.steps
        runner = replace(runner, step_budget=0 if has_own_steps else _STEP_BUDGET)
    short = replace(runner, limits=limits)
    found = reference.find(short, base, commit)
    if _may_be_hurt(runner, found):
        milder = {name: it for name, it in limits.items() if runner.budget and name not in _FRAGILE}
        longer = replace(runner, limits=milder)
        if _quality(other := reference.find(longer, base, commit)) > _quality(found):
            short, found = longer, other
    steps = next((event["steps"] for event in found.trace.all("out of budget")), None)
    return replace(short, steps=steps, step_budget=0, is_settled=True), found


def _limits(runner: Runner, commit: str) -> dict[str, int]:
    sandbox, settings = runner.sandbox, runner.sandbox.settings
    # A branch that was made by hand may count its batch size for each rank.
    may_shrink = is_by_tool(runner, commit) and sandbox.machine.kind == "virtual"
    limits = {"batches": max(3, settings.steps // 4), "epochs": 3, "interval": 2}
    if runner.budget:
        limits |= {"batches": 2, "epochs": 2}
    if may_shrink and runner.budget:
        size = 2 * settings.gpus
        return limits | {"batch_size": size, "loader_batch_size": size, "image_size": 256, "workers": 0}
    return limits | ({"batch_size": 4 * settings.gpus} if may_shrink else {})


def _may_be_hurt(runner: Runner, found: Reference) -> bool:
    trace = found.trace
    if all(_quality(found)) or trace.stalled or not trace.shortened:
        return False
    if not trace.first.steps and (missing.package(trace) or missing.path(trace)):
        return False
    # A found command has no time for a longer run once it trains at all.
    return not runner.budget or (not trace.first.steps and bool(trace.all("at work")))


def _quality(found: Reference) -> tuple[bool, bool]:
    return found.trace.finished, not found.request.one_device

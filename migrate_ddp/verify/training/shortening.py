"""Chooses how far the runs of a comparison are cut down."""

from dataclasses import replace

from migrate_ddp.project.settings import Settings
from migrate_ddp.verify.training import missing, reference
from migrate_ddp.verify.training.conversion import is_by_tool
from migrate_ddp.verify.training.reference import Reference
from migrate_ddp.verify.training.runs import Runner

# For a command that was found: the most steps, and the CPU seconds after which the original makes no more.
_STEPS, _STEP_BUDGET = 10, 8
_FRAGILE = ("image_size", "loader_batch_size")
"""Limits that a script may not survive, since its model or its loop expects the old size."""


def shortened(runner: Runner, base: str, commit: str) -> tuple[Runner, Reference]:
    """The runner for all further runs, and its reference. A cut is undone if the original runs worse."""
    if runner.is_settled:
        return runner, reference.find(runner, base, commit)
    limits = _limits(runner, commit) if runner.sandbox.settings.shorten else {}
    if runner.budget and runner.sandbox.settings.steps == Settings.steps:
        runner = replace(runner, steps=_STEPS, step_budget=_STEP_BUDGET)
    short = replace(runner, limits=limits)
    found = reference.find(short, base, commit)
    if (milder := _milder(short, found)) is not None:
        longer = replace(runner, limits=milder)
        other = reference.find(longer, base, commit)
        # If neither makes a step, the error to report is the one that no cut has caused.
        if _quality(other) > _quality(found) or not found.trace.first.steps:
            short, found = longer, other
    steps = next((event["steps"] for event in found.trace.all("out of budget")), runner.steps)
    return replace(short, steps=steps, step_budget=0, is_settled=True), found


def _limits(runner: Runner, commit: str) -> dict[str, int]:
    sandbox, settings = runner.sandbox, runner.sandbox.settings
    # A branch that was made by hand may count its batch size for each rank.
    may_shrink = is_by_tool(runner, commit) and sandbox.machine.kind == "virtual"
    limits = {"batches": max(3, settings.steps // 4), "epochs": 3, "interval": 2}
    if runner.budget:
        limits |= {"batches": 2, "epochs": 2, "in_files": True}
    if may_shrink and runner.budget:
        size = 2 * settings.gpus
        return limits | {"batch_size": size, "loader_batch_size": size, "image_size": 64, "workers": 0}
    return limits | ({"batch_size": 4 * settings.gpus} if may_shrink else {})


def _milder(runner: Runner, found: Reference) -> dict[str, int] | None:
    """The limits for a second try, if the first ones may be why the original failed."""
    trace = found.trace
    if all(_quality(found)) or trace.stalled or not trace.shortened:
        return None
    if not trace.first.steps and (missing.package(trace) or missing.path(trace)):
        return None
    if not runner.budget:
        return {}
    # A found command has no time for a longer run once it trains at all.
    applied = {event.get("limit") for event in trace.all("shortened")}
    # A pass over all the data before the training, to extract features say, expects every batch.
    has_only_evaluated = {call["training"] for call in trace.all("call")} == {False}
    suspects = ("batches", *_FRAGILE) if has_only_evaluated else _FRAGILE
    suspect = next((name for name in suspects if name in applied), None)
    if trace.first.steps or not suspect:
        return None
    return {name: most for name, most in runner.limits.items() if name != suspect}


def _quality(found: Reference) -> tuple[bool, bool]:
    return found.trace.finished, not found.request.one_device

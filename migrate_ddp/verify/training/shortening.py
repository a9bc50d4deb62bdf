"""Chooses how far the runs of a comparison are cut down."""

from dataclasses import replace

from migrate_ddp.verify.training import reference
from migrate_ddp.verify.training.runs import Runner


def shortened(runner: Runner, base: str, commit: str) -> Runner:
    """The runner as it is, if the original runs worse once it is shortened."""
    sandbox, settings = runner.sandbox, runner.sandbox.settings
    if not settings.shorten:
        return runner
    limits = {"batches": max(3, settings.steps // 4), "epochs": 3, "interval": 2}
    # A branch that was made by hand may count its batch size for each rank.
    is_by_tool = b"ddp_support" in sandbox.repository.sources(commit).files.get(runner.command.script, b"")
    if is_by_tool and sandbox.machine.kind == "virtual":
        limits["batch_size"] = 4 * settings.gpus
    short = replace(runner, limits=limits)
    found = reference.find(short, base, commit)
    if all(_quality(found)) or found.trace.stalled or not found.trace.shortened:
        return short
    return runner if _quality(reference.find(runner, base, commit)) > _quality(found) else short


def _quality(found: reference.Reference) -> tuple[bool, bool]:
    return found.trace.finished, not found.request.one_device

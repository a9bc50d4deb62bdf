"""Decides between the exact and the sharded training step, and says why."""

from codemods.rules.ddp.data_parallel import RULE as CONVERSION
from codemods.rules.ddp.sharded_step import RULE as SHARDING
from codemods.rules.ddp.single_gpu import RULE as SINGLE_GPU
from migrate_ddp.migration.drafts import Draft
from migrate_ddp.project.settings import Settings
from migrate_ddp.results import REPAIRED, Evidence, Strategy, Training
from migrate_ddp.verify.checks import Checks
from migrate_ddp.wording import count, some

_AUGMENTATIONS = (
    "Each rank's workers draw their own random augmentations, so they are not the very ones of the original."
)


def settle(draft: Draft, settings: Settings, checks: Checks | None) -> tuple[Draft, Strategy | None]:
    """Under `auto`, a sharded draft gives way to the exact one if the training comparison doubts it."""
    loops = [it for change in draft.changes if change.rule == SHARDING.name for it in change.fixed]
    others = list(dict.fromkeys(f"{it.path}: {it.message}" for it in draft.not_sharded))
    compared = None
    if checks and draft.exact and draft.tip:
        compared = checks.training(draft.tip, draft.entry_points)
    if compared and draft.exact and (doubt := _doubt(*compared)):
        return draft.exact(), Strategy("exact", (f"Sharding was not confirmed. {doubt}", *others))
    if loops:
        files = some(list(dict.fromkeys(loop.path for loop in loops)))
        lead = f"{count(len(loops), 'loop')} in {files} sharded. Any other gets whole batches."
        return draft, Strategy("sharded", (lead, _AUGMENTATIONS, *others))
    if not any(change.rule in (CONVERSION.name, SINGLE_GPU.name) for change in draft.changes):
        return draft, None
    return draft, Strategy("exact", tuple(others) or (_why_untried(settings),))


def _doubt(evidence: Evidence, training: Training | None) -> str:
    """A comparison that could not be made says nothing against sharding."""
    if training is None:
        return ""
    if training.command_source and not training.differences:
        return ""  # its gaps come from the guess
    if evidence.verdict in ("failed", "not verified"):
        return " ".join([evidence.summary, *(it.detail for it in training.differences[:1])])
    # The original needs its repairs under either strategy.
    return next((gap for gap in evidence.gaps if gap != REPAIRED), "")


def _why_untried(settings: Settings) -> str:
    return "--strategy exact was given." if settings.strategy == "exact" else "No loop could be sharded."

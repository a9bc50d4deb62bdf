"""Decides between the exact and the sharded training step, and says why."""

from codemods.rules.ddp.conversion import RULE as CONVERSION
from codemods.rules.ddp.sharding import RULE as SHARDING
from migrate_ddp.drafts import Draft
from migrate_ddp.report.model import Evidence, Strategy, Training
from migrate_ddp.report.wording import count, some
from migrate_ddp.settings import Settings
from migrate_ddp.verify.checks import Checks
from migrate_ddp.verify.training.verdict import REPAIRED

_AUGMENTATIONS = (
    "Each rank draws its own random augmentations, so they are not the very ones of the original."
)


def settle(draft: Draft, settings: Settings, checks: Checks | None) -> tuple[Draft, Strategy | None]:
    """A draft that is sharded on trial stays so only if the training comparison confirms it."""
    loops = [it for change in draft.changes if change.rule == SHARDING.name for it in change.fixed]
    others = [f"{it.path}: {it.message}" for it in draft.not_sharded]
    if draft.exact and draft.tip:
        doubt = _doubt(*checks.training(draft.tip), len(loops)) if checks else "--no-verify was given."
        if doubt:
            return draft.exact(), Strategy("exact", (f"Sharding was not confirmed. {doubt}", *others))
    if loops:
        files = some(list(dict.fromkeys(loop.path for loop in loops)))
        why = "the training comparison confirmed it" if draft.exact else "--strategy sharded was given"
        lead = f"{count(len(loops), 'training loop')} in {files} sharded, since {why}. All else is exact."
        return draft, Strategy("sharded", (lead, _AUGMENTATIONS, *others))
    if not any(change.rule == CONVERSION.name for change in draft.changes):
        return draft, None
    return draft, Strategy("exact", tuple(others) or (_why_untried(settings),))


def _doubt(evidence: Evidence, training: Training | None, loops: int) -> str:
    gaps = [gap for gap in evidence.gaps if gap != REPAIRED]  # that one is the same under either strategy
    if training is None or evidence.verdict in ("failed", "not verified"):
        details = [it.detail for it in training.differences] if training else []
        return " ".join([evidence.summary, *details[:1]])
    if gaps:
        return gaps[0]
    if len(training.sharded_at) < loops:
        return "The run did not reach every loop, or its data or its wrapper does not allow slices."
    return ""


def _why_untried(settings: Settings) -> str:
    if settings.strategy == "exact":
        return "--strategy exact was given."
    if settings.strategy == "auto" and not settings.run:
        return "Sharding is chosen only when a training comparison confirms it, which needs --run."
    return "No training loop could be sharded."

"""Decides which runs a comparison needs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from migrate_ddp.results import Difference, Evidence, Training
from migrate_ddp.verify.training import batches, reference, verdict
from migrate_ddp.verify.training.conversion import count_ranks
from migrate_ddp.verify.training.coverage import Coverage
from migrate_ddp.verify.training.outcome import BEYOND_ROUNDING, Outcome
from migrate_ddp.verify.training.reference import Reference
from migrate_ddp.verify.training.resuming import Resumed, Resuming
from migrate_ddp.verify.training.runs import Request, Runner
from migrate_ddp.verify.training.shortening import shortened
from migrate_ddp.verify.training.steps import Steps
from migrate_ddp.verify.training.traces import Trace

# In ULPs. With both signs, one run flips any ReLU or tie that the branch's rounding flipped.
_NUDGES = (8, -8, 64)
_PLAINLY_WRONG = 0.05


def verify_by_training(runner: Runner, base: str, commit: str) -> tuple[Evidence, Training | None]:
    if obstacle := runner.sandbox.obstacle():
        return Evidence("training", "not verified", obstacle), None
    runner, chosen = shortened(runner, base, commit)
    if reason := reference.why_useless(runner, chosen):
        return Evidence("training", "not verified", reason), None
    ranks, coverage = count_ranks(runner, base, commit), Coverage(runner.sandbox, base, commit)
    with coverage.recorded():
        evidence, training = _compare(_Comparison(runner, chosen, commit, ranks), base)
    if ranks > 1 and evidence.verdict in ("passed", "partly verified"):
        training = coverage.added_to(training, evidence.files)
    if more := runner.sandbox.settings.own_path:
        training = replace(training, command_after=f"{training.command_after} {more}")
    return evidence, training


def _compare(comparison: "_Comparison", base: str) -> tuple[Evidence, Training]:
    chosen = comparison.reference
    # With BatchNorm or dropout, one GPU matches several only after more runs, if at all.
    depends_on_chunks = chosen.trace.draws_in_model or chosen.trace.all("batch norm")
    if chosen.request.one_device and depends_on_chunks and (result := _via_fixes(comparison, base, ())):
        return result
    outcome = comparison.settle()
    if outcome.branch.is_for_one_gpu and chosen.on_one_device:
        chosen = replace(chosen, name=re.sub(r"\d+ (\w+) GPUs$", r"one \1 GPU", chosen.name))
    is_in_doubt = verdict.evidence(outcome, chosen).verdict != "passed" and not outcome.certain
    may_try_fixes = chosen.request.one_device and not depends_on_chunks and is_in_doubt
    if may_try_fixes and (result := _via_fixes(comparison, base, outcome.differences)):
        return result
    return replace(comparison, reference=chosen).conclude(outcome)


def _via_fixes(
    direct: "_Comparison", base: str, differences: Sequence[Difference]
) -> tuple[Evidence, Training] | None:
    """For an original that only runs on one GPU: compares it with its fixes there, and then the fixes with
    the branch on several GPUs.
    """
    runner, original = direct.runner, direct.reference
    repaired = reference.on_several_gpus_once_repaired(runner, base, direct.commit)
    if repaired is None:
        return None
    fixes = _Comparison(runner, original, repaired.commit, ranks=1, one_device=True).settle()
    if fixes.certain or fixes.doubtful or not fixes.steps.agreeing:
        return None
    repaired = replace(repaired, original_error=original.original_error, is_repaired=original.is_repaired)
    comparison = replace(direct, reference=repaired)
    rest = comparison.settle()
    if differences:
        rest.gaps.append(
            f"The fixed program trains otherwise on several GPUs than on one, from step "
            f"{differences[0].step}. A loss that each replica computes for itself does that."
        )
    evidence, training = comparison.conclude(rest)
    return replace(evidence, summary=f"{evidence.summary} On one GPU those fixes change nothing."), training


@dataclass(frozen=True)
class _Comparison:
    runner: Runner
    reference: Reference
    commit: str
    ranks: int
    one_device: bool = False

    def settle(self) -> Outcome:
        """Randomness is pinned only if need be, since a match without that shows more."""
        outcome = self._against(self.reference.trace, self.reference.request, "after")
        pinned, step_seconds = self._pinned(outcome), outcome.branch.step_seconds
        if not (pinned and outcome.steps.size > BEYOND_ROUNDING):
            outcome = self._with_noise(outcome)
        if pinned and not outcome.certain and (outcome.doubtful or outcome.steps.too_noisy_at):
            outcome = self._with_noise(self._again(outcome, pinned))
        outcome.step_seconds = step_seconds
        return outcome

    def conclude(self, outcome: Outcome) -> tuple[Evidence, Training]:
        """Checks resuming if all else matches, and gives the verdict."""

        def compare(runner: Runner, original: Trace) -> Outcome:
            resumed = replace(self, runner=runner)
            return resumed._with_noise(resumed._against(original, outcome.request, "resume-after"))

        found = Resumed()
        if outcome.steps.agreeing and not outcome.differences:
            found = Resuming(self.runner, self.reference.commit, self.commit, outcome, compare).check()
            outcome.certain += found.differences
        training = verdict.training(outcome, self.reference, self.runner.command)
        return verdict.evidence(outcome, self.reference), replace(training, resuming=found.summary)

    def _pinned(self, outcome: Outcome) -> Request | None:
        original, branch, whole = outcome.original, outcome.branch, self.reference.on_one_device
        if branch.is_for_one_gpu:
            draws = replace(self.reference.request, pinned=True, same_draws=original.draws_in_model)
            return draws if original.all("draws") else None
        sharded = batches.is_sharded(original, branch)
        chunks = tuple(event["shape"] for event in branch.first.all("batch norm")) if whole else ()
        if not (original.all("draws") or (sharded and original.all("noise"))):
            return replace(self.reference.request, batch_norm_chunks=chunks) if chunks else None
        return replace(
            self.reference.request,
            pinned=True,
            sharded=sharded,
            batch_sizes=batches.sizes(original),
            without_dropout=whole and original.draws_in_model,
            batch_norm_chunks=chunks,
        )

    def _again(self, outcome: Outcome, request: Request) -> Outcome:
        how = "randomness pinned" if request.pinned else "BatchNorm on each chunk"
        title = f"Training the original again, with {how}"
        original = self.runner.run(self.reference.commit, "before-pinned", title, request)
        if original.finished != outcome.original.finished:
            return outcome
        if request.pinned or original.orders != outcome.original.orders:
            return self._against(original, request, "after-pinned")
        # Nothing changes for the branch, so its run stands.
        return replace(outcome, original=original, request=request, repeats=[])

    def _against(self, original: Trace, request: Request, log: str) -> Outcome:
        own = replace(
            request,
            ranks=self.ranks,
            patience=original.patience,
            one_device=self.one_device,
            batch_norm_chunks=(),
        )
        how = f"under torchrun on {self.ranks} ranks" if self.ranks > 1 else "with DataParallel"
        title = "Training the fixes alone on one GPU" if self.one_device else f"Training the branch {how}"
        branch = self.runner.run(self.commit, log, title, own, like=original)
        return Outcome(original, branch, request, [], self.runner.sandbox.settings.timeout)

    def _with_noise(self, outcome: Outcome) -> Outcome:
        for nudge in _NUDGES[len(outcome.repeats) :]:
            done = len(outcome.repeats)
            if outcome.certain or not outcome.doubtful or _is_beyond_more_noise(outcome.steps, done):
                break
            request = replace(outcome.request, nudge=nudge)
            repeat = self.runner.run(
                self.reference.commit, "noise", "Measuring the original's own noise", request
            )
            outcome = replace(outcome, repeats=[*outcome.repeats, repeat])
        return outcome


def _is_beyond_more_noise(compared: Steps, repeats: int) -> bool:
    if not (repeats and compared.difference):
        return bool(repeats)
    # Only a gradient jumps when rounding flips a ReLU, which the first repeat may have missed.
    may_jump = compared.difference.kind == "gradient" and repeats < 2 and compared.size < _PLAINLY_WRONG
    return compared.excess > 50 and not may_jump

"""Decides which runs a comparison needs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from migrate_ddp.results import Difference, Evidence, Training
from migrate_ddp.verify.training import batches, reference, verdict
from migrate_ddp.verify.training.outcome import BEYOND_ROUNDING, Outcome
from migrate_ddp.verify.training.reference import Reference
from migrate_ddp.verify.training.runs import Request, Runner
from migrate_ddp.verify.training.shortening import shortened
from migrate_ddp.verify.training.steps import Steps
from migrate_ddp.verify.training.traces import Trace

# Both signs, so that one of the two tips over any ReLU or tie that the branch's rounding did.
_NUDGES = (8, -8, 64)
_PLAINLY_WRONG = 0.05
_DISTRIBUTED = re.compile(rb"init_process_group|DistributedDataParallel\(|LOCAL_RANK|\bAccelerator\(")


def verify_by_training(runner: Runner, base: str, commit: str) -> tuple[Evidence, Training | None]:
    evidence, training = _compare(runner, base, commit)
    if training and (more := runner.sandbox.settings.own_path):
        training = replace(training, command_after=f"{training.command_after} {more}")
    return evidence, training


def _compare(runner: Runner, base: str, commit: str) -> tuple[Evidence, Training | None]:
    if obstacle := runner.sandbox.obstacle():
        return Evidence("training", "not verified", obstacle), None
    runner, chosen = shortened(runner, base, commit)
    if reason := reference.why_useless(runner, chosen):
        return Evidence("training", "not verified", reason), None
    comparison = _Comparison(runner, chosen, commit, _ranks(runner, base, commit))
    # One GPU matches several only with more runs, if at all, when a model has BatchNorm or dropout.
    is_awkward = chosen.trace.draws_in_model or chosen.trace.all("batch norm")
    if chosen.request.one_device and is_awkward and (halves := _in_two_halves(comparison, base, ())):
        return halves
    outcome = comparison.settle()
    if outcome.branch.is_for_one_gpu and chosen.on_one_device:
        chosen = replace(chosen, name=re.sub(r"\d+ (\w+) GPUs$", r"one \1 GPU", chosen.name))
    direct = verdict.evidence(outcome, chosen), verdict.training(outcome, chosen, runner.command)
    if chosen.request.one_device and not is_awkward and direct[0].verdict != "passed" and not outcome.certain:
        return _in_two_halves(comparison, base, outcome.differences) or direct
    return direct


def _in_two_halves(
    direct: "_Comparison", base: str, differences: Sequence[Difference]
) -> tuple[Evidence, Training] | None:
    """One GPU cannot stand in for several in all things. So compare like with like: the original with its
    fixes on one GPU, and then those with the branch on several.
    """
    runner, original = direct.runner, direct.reference
    repaired = reference.on_several_gpus_once_repaired(runner, base, direct.commit)
    if repaired is None:
        return None
    fixes = _Comparison(runner, original, repaired.commit, ranks=1, one_device=True).settle()
    if fixes.certain or fixes.doubtful or not fixes.steps.agreeing:
        return None
    repaired = replace(repaired, original_error=original.original_error, is_repaired=original.is_repaired)
    rest = replace(direct, reference=repaired).settle()
    if differences:
        rest.gaps.append(
            f"The fixed program trains otherwise on several GPUs than on one, from step "
            f"{differences[0].step}. A loss that each replica computes for itself does that."
        )
    evidence = verdict.evidence(rest, repaired)
    evidence = replace(evidence, summary=f"{evidence.summary} On one GPU those fixes change nothing.")
    return evidence, verdict.training(rest, repaired, runner.command)


def patience(original: Trace) -> float:
    """For how many seconds a rank may make no progress before it counts as hung."""
    return 30 + 3 * original.seconds


def _ranks(runner: Runner, base: str, commit: str) -> int:
    """A script that was not converted still runs as one process."""
    repository = runner.sandbox.repository
    before, after = (repository.sources(it).files for it in (base, commit))
    script = after.get(runner.command.script, b"")
    by_tool = b"ddp_support" in script and re.search(rb"\bsetup\(", script)
    by_hand = any(
        len(_DISTRIBUTED.findall(content)) > len(_DISTRIBUTED.findall(before.get(path, b"")))
        for path, content in after.items()
        if not path.endswith("ddp_support.py")
    )
    settings = runner.sandbox.settings
    return settings.gpus if by_tool or by_hand or settings.own_path is not None else 1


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
        if pinned and not outcome.certain and (outcome.doubtful or outcome.steps.drowned_at):
            title = "Training the original again, with randomness pinned"
            original = self.runner.run(self.reference.commit, "before-pinned", title, pinned)
            if original.finished == outcome.original.finished:
                outcome = self._against(original, pinned, "after-pinned")
            outcome = self._with_noise(outcome)
        outcome.step_seconds = step_seconds
        return outcome

    def _pinned(self, outcome: Outcome) -> Request | None:
        original, branch, whole = outcome.original, outcome.branch, self.reference.on_one_device
        if branch.is_for_one_gpu:
            draws = replace(self.reference.request, pinned=True, same_draws=original.draws_in_model)
            return draws if original.all("draws") else None
        sharded = batches.is_sharded(original, branch)
        chunks = tuple(event["shape"] for event in branch.first.all("batch norm")) if whole else ()
        if not (original.all("draws") or chunks or (sharded and original.all("noise"))):
            return None
        return replace(
            self.reference.request,
            pinned=True,
            sharded=sharded,
            batch_sizes=batches.sizes(original),
            without_dropout=whole and original.draws_in_model,
            batch_norm_chunks=chunks,
        )

    def _against(self, original: Trace, request: Request, log: str) -> Outcome:
        own = replace(
            request,
            ranks=self.ranks,
            patience=patience(original),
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
    # Only a gradient jumps when rounding tips a ReLU over, which the first repeat may have missed.
    may_jump = compared.difference.kind == "gradient" and repeats < 2 and compared.size < _PLAINLY_WRONG
    return compared.excess > 50 and not may_jump

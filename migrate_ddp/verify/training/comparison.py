"""Decides which runs are needed, and what they add up to."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from migrate_ddp.report.model import Difference, Evidence, Training, Verdict
from migrate_ddp.report.wording import count, some
from migrate_ddp.verify.training import batches, effects, steps
from migrate_ddp.verify.training.runs import Request, Runner
from migrate_ddp.verify.training.traces import Trace

LEAST_PATIENCE = 45
# Both signs, so that one of the two tips over any ReLU or tie that the branch's rounding did.
_NUDGES = (8, -8, 64)
_BEYOND_ROUNDING = 1e-3
_PLAINLY_WRONG = 0.05
_DISTRIBUTED = re.compile(rb"init_process_group|\baccelerate\b|lightning|deepspeed")


@dataclass(frozen=True)
class _Reference:
    commit: str
    name: str
    request: Request
    trace: Trace
    caveats: tuple[str, ...]

    @property
    def on_one_device(self) -> bool:
        return not self.trace.all("split")


@dataclass
class _Outcome:
    original: Trace
    branch: Trace
    request: Request
    steps: steps.Steps
    repeats: list[Trace] = field(default_factory=list)
    certain: list[Difference] = field(default_factory=list)
    doubtful: list[Difference] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)


def verify_by_training(
    runner: Runner, base: str, commit: str, modernised: Callable[[], str]
) -> tuple[Evidence, Training | None]:
    """`modernised` gives the original with just its legacy faults fixed, in case it cannot run at all."""
    if obstacle := runner.sandbox.obstacle():
        return Evidence("training", "not verified", obstacle), None
    reference = _reference(runner, base, modernised)
    comparison = _Comparison(runner, reference, commit, _ranks(runner, base, commit))
    if not reference.trace.first.steps:
        return Evidence("training", "not verified", _why_no_steps(runner, reference)), None
    outcome = comparison.settle()
    return comparison.evidence(outcome), comparison.training(outcome)


def _ranks(runner: Runner, base: str, commit: str) -> int:
    """A script that was not converted still runs as one process."""
    repository = runner.sandbox.repository
    files = repository.sources(commit).files
    script = files.get(runner.command.script, b"")
    by_tool = b"ddp_support" in script and re.search(rb"\bsetup\(", script)
    changed = (path for path in repository.changed_files(base, commit) if not path.endswith("ddp_support.py"))
    by_hand = any(_DISTRIBUTED.search(files.get(path, b"")) for path in changed)
    return runner.sandbox.settings.gpus if by_tool or by_hand else 1


def _reference(runner: Runner, base: str, modernised: Callable[[], str]) -> _Reference:
    """The closest thing to the original that runs, or failing that the one that gets furthest."""
    tried = []
    for candidate in _candidates(runner, base, modernised):
        if candidate.trace.finished or candidate.trace.stalled:
            return candidate
        tried.append(candidate)
    return max(tried, key=lambda candidate: len(candidate.trace.first.steps))


def _candidates(runner: Runner, base: str, modernised: Callable[[], str]) -> Iterator[_Reference]:
    machine = runner.sandbox.machine
    several = count(machine.gpus, f"{machine.kind} GPU")
    caveats: tuple[str, ...] = ()
    for index, name in enumerate(("the original", "the original with its legacy code updated")):
        commit = modernised() if index else base
        if index and commit == base:
            return
        log = "training-before" + "-updated" * index
        trace = runner.run(commit, log, f"Training {name} on {several}", Request())
        yield _Reference(commit, f"{name} on {several}", Request(), trace, caveats)
        failure = f"{name.capitalize()} crashes on {several}: {trace.error}"
        if trace.all("split"):
            request = Request(one_device=True)
            trace = runner.run(commit, f"{log}-one-gpu", f"Training {name} on one GPU", request)
            yield _Reference(commit, f"{name} on one {machine.kind} GPU", request, trace, (*caveats, failure))
        caveats = (f"The original does not run on this torch: {trace.error}",)


def _why_no_steps(runner: Runner, reference: _Reference) -> str:
    trace, left_out = reference.trace, sorted(runner.sandbox.copy.left_out)
    if trace.stalled:
        return f"The original made no step in {runner.sandbox.settings.timeout} s (--timeout)."
    if trace.finished:
        return (
            f"{runner.command.script} ended without changing a parameter, so there is no training to compare."
        )
    without = f" It ran without {some(left_out)}." if left_out else ""
    return f"The original failed before its first step: {trace.error}.{without}"


@dataclass(frozen=True)
class _Comparison:
    runner: Runner
    reference: _Reference
    commit: str
    ranks: int

    def settle(self) -> _Outcome:
        """Randomness is pinned only if need be, since a match without that shows more."""
        outcome = self._compare(self.reference.trace, self.reference.request, "")
        pinned = self._pinned(outcome)
        if not (pinned and outcome.steps.size > _BEYOND_ROUNDING):
            outcome = self._with_noise(outcome)
        if pinned and not outcome.certain and (outcome.doubtful or outcome.steps.drowned_at):
            title = "Training the original again, with randomness pinned"
            original = self.runner.run(self.reference.commit, "training-before-pinned", title, pinned)
            if len(original.first.steps) == len(outcome.original.first.steps):
                outcome = self._with_noise(self._compare(original, pinned, "-pinned"))
        return outcome

    def _pinned(self, outcome: _Outcome) -> Request | None:
        original, branch, whole = outcome.original, outcome.branch, self.reference.on_one_device
        sharded = batches.is_sharded(original, branch)
        chunks = tuple(event["shape"] for event in branch.first.all("batch norm")) if whole else ()
        if not (original.all("draws") or chunks or (sharded and original.all("noise"))):
            return None
        draws_in_model = any(event["place"] == "model" for event in original.all("draws"))
        return replace(
            self.reference.request,
            pinned=True,
            sharded=sharded,
            batch_sizes=batches.sizes(original),
            without_dropout=whole and draws_in_model,
            batch_norm_chunks=chunks,
        )

    def _compare(self, original: Trace, request: Request, suffix: str) -> _Outcome:
        patience = LEAST_PATIENCE + 5 * original.seconds
        own = replace(request, ranks=self.ranks, patience=patience, one_device=False, batch_norm_chunks=())
        how = f"under torchrun on {count(self.ranks, 'rank')}" if self.ranks > 1 else "with DataParallel"
        branch = self.runner.run(
            self.commit, f"training-after{suffix}", f"Training the branch {how}", own, original
        )
        return self._judge(original, branch, request, [])

    def _with_noise(self, outcome: _Outcome) -> _Outcome:
        for index, nudge in enumerate(_NUDGES):
            if outcome.certain or not outcome.doubtful or _is_beyond_more_noise(outcome.steps, index):
                break
            name, title = f"training-noise-{index + 1}", "Measuring the original's own noise"
            repeat = self.runner.run(
                self.reference.commit, name, title, replace(outcome.request, nudge=nudge)
            )
            outcome = self._judge(
                outcome.original, outcome.branch, outcome.request, [*outcome.repeats, repeat]
            )
        return outcome

    def _judge(self, original: Trace, branch: Trace, request: Request, repeats: list[Trace]) -> _Outcome:
        compared = steps.compare(original, branch, repeats, self.reference.on_one_device)
        outcome = _Outcome(original, branch, request, compared, repeats, gaps=list(compared.gaps.values()))
        if compared.difference:
            (outcome.certain if compared.is_certain else outcome.doubtful).append(compared.difference)
        if not branch.finished:
            self._judge_ending(outcome)
        elif original.finished:
            self._judge_effects(outcome)
        if not original.finished:
            ending = "ran out of time (--timeout)" if original.stalled else f"failed: {original.error}"
            outcome.gaps.append(f"After step {len(original.first.steps)} the original {ending}")
        return outcome

    def _judge_ending(self, outcome: _Outcome) -> None:
        original, branch = outcome.original, outcome.branch
        done = min(len(rank.steps) for rank in branch.ranks)
        timeout = self.runner.sandbox.settings.timeout
        if not original.finished and done >= len(original.first.steps):
            return
        if not branch.stalled:
            outcome.certain.append(Difference("crash", done + 1, "", f"The branch failed: {branch.error}"))
        elif original.seconds < timeout / 2:
            cause = "A rank waits in a collective that another never joins: look at what only some ranks run."
            outcome.certain.append(
                Difference("hang", done + 1, "", f"It was ended: {branch.positions}.", cause)
            )
        else:
            outcome.gaps.append(f"The branch ran out of time (--timeout) after step {done}.")

    def _judge_effects(self, outcome: _Outcome) -> None:
        original, branch, compared = outcome.original, outcome.branch, outcome.steps
        made, expected = [len(rank.steps) for rank in branch.ranks], len(original.first.steps)
        found = effects.compare(original, branch, self._precision(outcome))
        outcome.certain += found.certain
        if compared.difference:
            return
        if set(made) != {expected} and not compared.drowned_at:
            counts = " and ".join(map(str, dict.fromkeys(made)))
            detail = f"The original made {count(expected, 'step')}, and the branch {counts}."
            cause = "The loader has another length, or a stopping decision differs."
            found.doubtful = [Difference("steps", min(*made, expected) + 1, "", detail, cause)]
        unsteady = {
            (it.kind, it.subject)
            for repeat in outcome.repeats
            for it in effects.compare(original, repeat, self._precision(outcome)).doubtful
        }
        outcome.doubtful += [it for it in found.doubtful if (it.kind, it.subject) not in unsteady]
        if skipped := [it.subject for it in found.doubtful if (it.kind, it.subject) in unsteady]:
            outcome.gaps.append(f"The original does not repeat {some(skipped, 3)}, so that was not compared.")
        outcome.gaps += found.gaps

    def _precision(self, outcome: _Outcome) -> float | None:
        """How closely the figures in logs and checkpoints must agree, if they can be compared at all."""
        compared = outcome.steps
        if compared.drowned_at or compared.gaps.keys() & {"buffers", "unused"}:
            return None
        return max(1e-4, 10 * compared.drift, compared.tolerance)

    def evidence(self, outcome: _Outcome) -> Evidence:
        compared, run = outcome.steps, outcome.branch.run
        files = tuple(sorted(run.executed))
        differences = self._differences(outcome)
        if differences:
            at = f" at step {differences[0].step}" if differences[0].step else ""
            summary = f"The branch departs{at} from {self.reference.name}."
            return Evidence("training", "failed", summary, self.reference.caveats, files)
        gaps = [*self.reference.caveats, *self._limits(outcome), *outcome.gaps]
        verdict: Verdict = "partly verified" if gaps else "passed"
        closeness = f"to within {compared.drift:.1g}" if compared.drift else "exactly"
        summary = f"The branch matches {self.reference.name} over {count(compared.agreeing, 'step')}."
        summary += f" The gradients agree {closeness}."
        if not compared.agreeing or run.shadowed or self._is_unalignable(outcome):
            verdict, summary = "not verified", f"No step could be compared with {self.reference.name}."
        return Evidence("training", verdict, summary, tuple(gaps), files)

    def _is_unalignable(self, outcome: _Outcome) -> bool:
        """One GPU draws noise for a whole batch, where several draw it for a chunk each."""
        draws = any(event["place"] == "model" for event in outcome.original.all("draws"))
        return bool(
            self.reference.on_one_device and draws and outcome.steps.difference and not outcome.certain
        )

    def _differences(self, outcome: _Outcome) -> tuple[Difference, ...]:
        found = outcome.certain + ([] if self._is_unalignable(outcome) else outcome.doubtful)
        return tuple(sorted(found, key=lambda it: it.step or float("inf")))

    def _limits(self, outcome: _Outcome) -> Iterator[str]:
        if self.ranks == 1:
            yield f"{self.runner.command.script} was not converted, so the branch ran without torchrun."
        if self.reference.on_one_device and not self.reference.request.one_device:
            yield "The original never split a batch between GPUs. Does it need an argument for that?"
        if self._is_unalignable(outcome):
            yield "The model draws random numbers, which differ between one GPU and several."
        if outcome.request.without_dropout:
            yield "Dropout was switched off on both sides, since one GPU draws other masks than several."
        if step := outcome.steps.drowned_at:
            yield f"From step {step} on the original differs as much from itself, by rounding or by chance."
        for path, other in outcome.branch.run.shadowed.items():
            yield f"The run used {other} instead of the branch's {path}."

    def training(self, outcome: _Outcome) -> Training:
        command = self.runner.command
        after = f"torchrun --nproc-per-node {self.ranks}" if self.ranks > 1 else "python"
        return Training(
            command.started_by("python"),
            command.started_by(after),
            self.reference.name,
            tuple(outcome.steps.curve),
            self._differences(outcome),
            tuple(_held_fixed(outcome)),
            command.script,
        )


def _is_beyond_more_noise(compared: steps.Steps, repeats: int) -> bool:
    if not (repeats and compared.difference):
        return bool(repeats)
    # Only a gradient jumps when rounding tips a ReLU over, which the first repeat may have missed.
    may_jump = compared.difference.kind == "gradient" and repeats < 2 and compared.size < _PLAINLY_WRONG
    return compared.excess > 50 and not may_jump


def _held_fixed(outcome: _Outcome) -> Sequence[str]:
    request = outcome.request
    held = {
        "the seeds that the script leaves open": True,
        "the order of DistributedSampler, set to the original's": outcome.branch.all("sampler"),
        "the random numbers of each sample and each replica": request.pinned,
        "the noise that the loop draws for a batch": request.sharded and outcome.original.all("noise"),
        "BatchNorm, which normalised each GPU's chunk by itself on both sides": outcome.original.all(
            "chunked"
        ),
    }
    return [text for text, applies in held.items() if applies]

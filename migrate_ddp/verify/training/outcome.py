"""All the differences between a run of the original and one of the branch."""

from dataclasses import dataclass, field

from migrate_ddp.results import Difference
from migrate_ddp.verify.training import checkpoints, effects
from migrate_ddp.verify.training.runs import Request
from migrate_ddp.verify.training.steps import Steps, compare
from migrate_ddp.verify.training.traces import CAUSED_BY_ANOTHER_RANK, Trace
from migrate_ddp.wording import count, some

BEYOND_ROUNDING = 1e-3
# A larger drift may flip a prediction, which changes an accuracy.
_HARMLESS_DRIFT = 1e-4


@dataclass
class Outcome:
    original: Trace
    branch: Trace
    request: Request
    """How the original was run."""
    repeats: list[Trace]
    """More runs of the original, each with its weights moved by a rounding error."""
    timeout: int
    step_seconds: float | None = None
    """The branch's, from its first run: pinning the randomness slows a run down."""
    steps: Steps = field(init=False)
    certain: list[Difference] = field(init=False, default_factory=list)
    doubtful: list[Difference] = field(init=False, default_factory=list)
    """Differences that noise or other random numbers might yet explain."""
    gaps: list[str] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        original = self.original
        is_excused = not (original.all("split") or self.branch.is_for_one_gpu)
        self.steps = compare(original, self.branch, self.repeats, on_one_device=is_excused)
        self.gaps += self.steps.gaps.values()
        if self.steps.difference:
            (self.certain if self.steps.is_certain else self.doubtful).append(self.steps.difference)
        if not self.branch.finished:
            self._judge_ending()
        elif original.finished:
            self._judge_effects()
        if not original.finished:
            ending = "ran out of time (--timeout)" if original.stalled else f"failed: {original.error}"
            self.gaps.append(f"After step {len(original.first.steps)} the original {ending}.")

    @property
    def draws_depend_on_gpus(self) -> bool:
        """One GPU draws a model's noise for a whole batch, where several draw it for a chunk each."""
        whole = not self.original.all("split") and self.original.draws_in_model
        whole &= not self.request.same_draws
        return whole and bool(self.doubtful) and not self.certain

    @property
    def differences(self) -> tuple[Difference, ...]:
        # A certain difference ends the runs, so the others may never have been tested against chance.
        is_beyond_chance = self.steps.size > BEYOND_ROUNDING and not self.original.all("draws")
        is_untested = self.certain and not is_beyond_chance
        found = self.certain + ([] if self.draws_depend_on_gpus or is_untested else self.doubtful)
        return tuple(sorted(found, key=lambda it: it.step or float("inf")))

    def _judge_ending(self) -> None:
        original, branch = self.original, self.branch
        done = min(len(rank.steps) for rank in branch.ranks)
        if not original.finished and done >= len(original.first.steps):
            return
        if not branch.stalled:
            cause = branch.early_exit if CAUSED_BY_ANOTHER_RANK.search(branch.error) else ""
            self.certain.append(
                Difference("crash", done + 1, "", f"The branch failed: {branch.error}", cause)
            )
        elif original.seconds < self.timeout / 2:
            cause = "A rank waits in a collective that another never joins: look at what only some ranks run."
            self.certain.append(
                Difference(
                    "hang", done + 1, "", f"It was ended: {branch.positions}.", branch.early_exit or cause
                )
            )
        else:
            self.gaps.append(f"The branch ran out of time (--timeout) after step {done}.")

    def _judge_effects(self) -> None:
        found = effects.compare(self.original, self.branch, self._precision)
        self.certain += found.certain
        if self.steps.difference:
            return
        made, expected = [len(rank.steps) for rank in self.branch.ranks], len(self.original.first.steps)
        if set(made) != {expected} and not self.steps.too_noisy_at:
            counts = " and ".join(map(str, dict.fromkeys(made)))
            detail = f"The original made {count(expected, 'step')}, and the branch {counts}."
            cause = "The loader has another length, or a stopping decision differs."
            self.doubtful.append(Difference("steps", min(*made, expected) + 1, "", detail, cause))
            return
        if self.steps.too_noisy_at and not self.steps.agreeing:
            return
        own = [effects.compare(self.original, repeat, self._precision) for repeat in self.repeats]
        unsteady = {(it.kind, it.subject) for other in own for it in (*other.doubtful, *other.figures)}
        if self.steps.drift > _HARMLESS_DRIFT:
            unsteady |= {(it.kind, it.subject) for it in found.figures}
        saved = checkpoints.differences(self.original, self.branch, self.repeats, self._precision)
        candidates = [*found.doubtful, *saved, *found.figures]
        self.doubtful += [it for it in candidates if (it.kind, it.subject) not in unsteady]
        if skipped := [it.subject for it in candidates if it not in self.doubtful]:
            self.gaps.append(f"Noise or chance changes {some(skipped, 3)} too much for a comparison.")
        self.gaps += found.gaps

    @property
    def _precision(self) -> float | None:
        """How closely outputs, logs and checkpoints must agree, if they can be compared at all."""
        if self.steps.too_noisy_at or self.steps.gaps.keys() & {"buffers", "unused"}:
            return None
        return max(1e-4, 10 * self.steps.drift, self.steps.tolerance)

"""Compares two runs step by step, up to the first difference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from migrate_ddp.results import Difference, DifferenceKind, TrainingStep
from migrate_ddp.verify.distances import (
    Sketch,
    Sketches,
    Tolerance,
    combined,
    distance,
    is_finite,
    length,
    overall,
    ratio,
    renaming,
    rounding,
)
from migrate_ddp.verify.training import batches, causes
from migrate_ddp.verify.training.traces import Event, Trace
from migrate_ddp.wording import count, some

_KINDS = ("gradients", "parameters", "buffers")
# Gradients that are further apart than this show nothing, even if the original's own noise explains it.
_TOO_FAR = 0.02


@dataclass
class Steps:
    curve: list[TrainingStep] = field(default_factory=list)
    difference: Difference | None = None
    size: float = 0.0
    """How large the difference is, relative to all tensors of its kind."""
    excess: float = 0.0
    """How many times it exceeds its tolerance."""
    is_certain: bool = False
    """Neither rounding nor other random numbers could explain the difference."""
    agreeing: int = 0
    """The number of steps that agree and had a gradient to compare."""
    drift: float = 0.0
    """The largest gradient difference among those."""
    too_noisy_at: int = 0
    """The step from which the original's own noise hides everything."""
    tolerance: float = 0.0
    """For parameters and buffers, after the last step that was compared."""
    gaps: dict[str, str] = field(default_factory=dict)


def compare(original: Trace, branch: Trace, repeats: Sequence[Trace], on_one_device: bool) -> Steps:
    result = Steps()
    comparer = _Comparer(original, branch, repeats, on_one_device, result)
    for number in range(1, min(len(rank.steps) for rank in (original.first, *branch.ranks)) + 1):
        comparer.step(number)
    return result


def _renamed(event: Event, original: Event) -> Event:
    names = renaming(original["parameters"], event["parameters"])
    names |= renaming(original.get("buffers", {}), event.get("buffers", {}))
    return event | {
        kind: {names.get(name, name): sketch for name, sketch in event[kind].items()}
        for kind in _KINDS
        if kind in event
    }


def _figure(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _by_how_much(name: str, expected: Sketches, found: Sketches, allowed: float) -> str:
    size = length(expected[name])
    if not math.isfinite(error := distance(expected[name], found.get(name))):
        return "has another shape, or is finite on one side only"
    if not size:
        return f"is {error:.2g} away from zero"
    return f"has a relative error of {error / size:.2g}, where rounding explains {allowed / size:.2g}"


@dataclass
class _Comparer:
    original: Trace
    branch: Trace
    repeats: Sequence[Trace]
    on_one_device: bool
    result: Steps
    noise: dict[str, float] = field(default_factory=dict)
    """The largest relative tolerance so far, for each kind."""
    exempt: set[str] = field(default_factory=set)
    """Parameters whose values say nothing about the branch."""

    def step(self, number: int) -> None:
        expected = self.original.first.steps[number - 1]
        ranks = [_renamed(rank.steps[number - 1], expected) for rank in self.branch.ranks]
        gradients = self._gradients(expected, ranks)
        tolerances = self._tolerances(number, expected)
        losses = [rank["loss"] for rank in ranks if rank["loss"] is not None]
        error = overall(expected["gradients"], gradients)
        self.result.curve.append(
            TrainingStep(
                number,
                _figure(expected["loss"]),
                _figure(sum(losses) / len(losses)) if losses else None,
                _figure(error),
                _figure(overall(expected["parameters"], ranks[0]["parameters"])),
                _figure(tolerances["gradients"].relative),
            )
        )
        if self.result.difference or self._ranks_disagree(number, expected, ranks, tolerances["parameters"]):
            return
        if self.result.too_noisy_at:
            return
        same_loss = self._same_loss(number, expected["loss"], losses, tolerances["gradients"].relative)
        self._check(number, expected, ranks[0], gradients, tolerances, same_loss)
        if self.result.difference:
            return
        if error > _TOO_FAR:
            self.result.too_noisy_at = number
            return
        self.result.agreeing += any(map(length, expected["gradients"].values()))
        self.result.drift = max(self.result.drift, error)
        self.result.tolerance = max(tolerances["parameters"].relative, tolerances["buffers"].relative)
        if not all(map(is_finite, expected["gradients"].values())):
            self._gap("finite", f"Some gradients of step {number} are not finite on either side.")
        if not same_loss:
            self._gap("loss", f"The loss of step {number} differs, although its gradients agree.")

    def _gap(self, topic: str, text: str) -> None:
        self.result.gaps.setdefault(topic, text)

    def _gradients(self, expected: Event, ranks: list[Event]) -> Sketches:
        """A hand-written update may average the gradients after they were read."""
        own: Sketches = ranks[0]["gradients"]
        if ranks[0]["settings"] is not None:
            return own
        means = [
            {name: combined([rank["gradients"].get(name) for rank in ranks], factor) for name in own}
            for factor in (1 / len(ranks), 1)
        ]
        return min([own, *means], key=lambda it: overall(expected["gradients"], it))

    def _tolerances(self, number: int, expected: Event) -> dict[str, Tolerance]:
        repeats = [it.first.steps[number - 1] for it in self.repeats if len(it.first.steps) >= number]
        calls = self.original.first.calls[number - 1]
        floor = rounding(max([expected["eps"], *(call["eps"] for call in calls)]))
        tolerances = {}
        for kind in _KINDS:
            # Weights inherit the gradients' rounding only in so far as they have moved.
            share = self._movement(expected) if kind == "parameters" else 1
            compared = self._steady(expected[kind]) if kind == "parameters" else expected[kind]
            found = Tolerance.measured(compared, (it[kind] for it in repeats), floor * share)
            self.noise[kind] = max(self.noise.get(kind, 0), found.relative)
            tolerances[kind] = Tolerance(self.noise[kind], found.own)
            if kind == "gradients":
                # Adam's update is arbitrary where a gradient is all rounding, as before BatchNorm.
                self.exempt.update(name for name, it in compared.items() if 0 < length(it) < found.own[name])
        return tolerances

    def _movement(self, expected: Event) -> float:
        starts = self.original.first.all("start")
        return min(1, overall(expected["parameters"], starts[0]["parameters"])) if starts else 1

    def _same_loss(self, number: int, expected: float | None, found: list[float], relative: float) -> bool:
        if expected is None or not found or not all(map(math.isfinite, (expected, *found))):
            return expected is None or not math.isfinite(expected)
        scale = max(abs(step["loss"] or 0) for step in self.original.first.steps[:number])
        allowed = max(1e-5, relative) * max(scale, *map(abs, found))
        return any(abs(loss - expected) <= allowed for loss in (fmean(found), sum(found)))

    def _check(
        self,
        number: int,
        expected: Event,
        first: Event,
        gradients: Sketches,
        tolerances: dict[str, Tolerance],
        same_loss: bool,
    ) -> None:
        self._exempt_unused(expected, first)
        weights = self._steady(expected["parameters"])
        if number == 1 and self._starts_differ():
            return
        wrong = self._beyond(expected["gradients"], gradients, tolerances["gradients"])
        wrong |= {
            name: it for name, it in expected["gradients"].items() if name not in gradients and length(it)
        }
        if wrong:
            self._blame_gradients(number, expected, gradients, wrong, tolerances["gradients"], same_loss)
        elif wrong := self._beyond(weights, first["parameters"], tolerances["parameters"]):
            cause = causes.of_update(next(iter(wrong)), expected, first)
            self._blame("parameter", number, wrong, first["parameters"], tolerances["parameters"], cause)
        elif wrong := self._beyond(expected["buffers"], first["buffers"], tolerances["buffers"]):
            if self.on_one_device:
                text = "follow the first GPU's share of a batch, so they differ from a run on one GPU."
                self._gap("buffers", f"{some(list(wrong), 2)} {text}")
            else:
                self._blame("buffer", number, wrong, first["buffers"], tolerances["buffers"], causes.BUFFER)
        if lost := [name for kind in _KINDS[1:] for name in expected[kind] if name not in first[kind]]:
            self._gap("lost", f"The branch has nothing to compare with {some(lost, 3)}.")

    def _exempt_unused(self, expected: Event, found: Event) -> None:
        for name, gradient in expected["gradients"].items() if self.on_one_device else ():
            zeroed = gradient is None and (other := found["gradients"].get(name)) and not length(other)
            if zeroed and distance(expected["parameters"][name], found["parameters"][name]):
                self.exempt.add(name)
                self._gap("unused", f"{name} went unused, and only several GPUs apply weight decay then.")

    def _beyond(self, expected: Sketches, found: Sketches, tolerance: Tolerance) -> dict[str, Sketch]:
        """The tensors that differ, the one with the largest difference first."""
        errors = {name: distance(it, found[name]) for name, it in expected.items() if name in found}
        names = [name for name in errors if errors[name] > tolerance.allows(name, expected[name])]
        return {name: expected[name] for name in sorted(names, key=lambda it: -errors[it])}

    def _steady(self, parameters: Sketches) -> Sketches:
        return {name: it for name, it in parameters.items() if name not in self.exempt}

    def _blame(
        self,
        kind: DifferenceKind,
        step: int,
        wrong: Sketches,
        found: Sketches,
        tolerance: Tolerance,
        cause: str,
    ) -> None:
        name = next(iter(wrong))
        amount = _by_how_much(name, wrong, found, tolerance.allows(name, wrong[name]))
        subject = {"gradient": "Its gradient", "ranks": "Between the ranks it"}.get(kind, "It")
        others = f" So do {count(len(wrong) - 1, 'other tensor')}." if len(wrong) > 2 else ""
        self.result.difference = Difference(kind, step, name, f"{subject} {amount}.{others}", cause)
        everything = self.original.first.steps[step - 1]["parameters" if kind == "ranks" else f"{kind}s"]
        error = math.hypot(*(distance(it, found.get(name)) for name, it in wrong.items()))
        self.result.excess = ratio(
            distance(wrong[name], found.get(name)), tolerance.allows(name, wrong[name])
        )
        self.result.size = ratio(error, math.hypot(*map(length, everything.values())))

    def _ranks_disagree(self, number: int, expected: Event, ranks: list[Event], tolerance: Tolerance) -> bool:
        trained = {name: it for name, it in ranks[0]["parameters"].items() if name in ranks[0]["gradients"]}
        for other in ranks[1:]:
            if wrong := self._beyond(trained, other["parameters"], tolerance):
                self._blame("ranks", number, wrong, other["parameters"], tolerance, causes.UNSYNCHRONISED)
                # Synchronised ranks agree to the bit on the CPU, and nearly so on GPUs.
                self.result.is_certain = overall(wrong, other["parameters"]) > 100 * rounding(expected["eps"])
                return True
        return False

    def _starts_differ(self) -> bool:
        expected, found = (trace.first.all("start") for trace in (self.original, self.branch))
        if not (expected and found):
            return False
        repeats = [event["parameters"] for trace in self.repeats for event in trace.first.all("start")]
        tolerance = Tolerance.measured(expected[0]["parameters"], repeats, 0)
        weights = _renamed(found[0], expected[0])["parameters"]
        if wrong := self._beyond(expected[0]["parameters"], weights, tolerance):
            self._blame("parameter", 1, wrong, weights, tolerance, causes.START)
        return bool(wrong)

    def _blame_gradients(
        self,
        step: int,
        expected: Event,
        found: Sketches,
        wrong: Sketches,
        tolerance: Tolerance,
        same_loss: bool,
    ) -> None:
        original, branch = self.original, self.branch
        cause = causes.of_gradients(original, branch, step, wrong, found, same_loss)
        self._blame("gradient", step, wrong, found, tolerance, cause)
        assert self.result.difference
        consequence = self.result.difference.detail.replace("Its gradient", "So its gradient", 1)
        name = self.result.difference.subject
        if misshared := batches.misshared(original, branch, step):
            self.result.difference = Difference(
                "batch", step, name, f"{misshared[0]} {consequence}", misshared[1]
            )
            self.result.is_certain = misshared == batches.SAME_ON_EVERY_RANK
        elif not batches.agree(batches.calls(original, step, True), batches.calls(branch, step, True)):
            detail = f"The batch holds other values than the original's. {consequence}"
            self.result.difference = Difference("batch", step, name, detail, causes.of_batches(branch))

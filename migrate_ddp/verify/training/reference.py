"""What a branch is compared with: the original on several GPUs, or the closest thing to it that runs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from migrate_ddp.verify.repairs import with_legacy_fixes, with_safe_fixes
from migrate_ddp.verify.training import missing
from migrate_ddp.verify.training.runs import Request, Runner
from migrate_ddp.verify.training.traces import Trace
from migrate_ddp.wording import count, some

_REPAIRS = ("the original with its legacy fixes", "the original with its legacy and replication fixes")
_USAGE_ERROR = 2


@dataclass(frozen=True)
class Reference:
    commit: str
    name: str
    request: Request
    trace: Trace
    original_error: str = ""
    """Why the original on several GPUs could not serve."""
    is_repaired: bool = False

    @property
    def on_one_device(self) -> bool:
        return not self.trace.all("split")


def find(runner: Runner, base: str, branch: str) -> Reference:
    """Returns the first candidate that runs to its end, or else the one that gets furthest."""
    tried: list[Reference] = []
    for candidate in _candidates(runner, base, branch):
        if tried:
            candidate = replace(candidate, original_error=tried[0].trace.error)
        if candidate.trace.stalled or candidate.trace.run.exit.status in (0, _USAGE_ERROR):
            return candidate
        if not candidate.trace.all("at work") and missing.names_a_file(candidate.trace):
            return candidate  # no fix brings a file back
        tried.append(candidate)
    furthest = max(tried, key=lambda candidate: len(candidate.trace.first.steps))
    # If none made a step, the error of the repaired one is what the user has to mend.
    return furthest if furthest.trace.first.steps or not tried[-1].is_repaired else tried[-1]


def on_several_gpus_once_repaired(runner: Runner, base: str, branch: str) -> Reference | None:
    repairs = list(_repairs(runner, base, branch))
    found = _on_several_gpus(runner, *repairs[-1]) if repairs else None
    return found if found and found.trace.finished and not found.on_one_device else None


def _on_several_gpus(runner: Runner, name: str, commit: str) -> Reference:
    machine = runner.sandbox.machine
    title = f"{name} on {count(machine.gpus, f'{machine.kind} GPU')}"
    trace = runner.run(commit, "before", f"Training {title}", Request())
    return Reference(commit, title, Request(), trace, is_repaired=name in _REPAIRS)


def _candidates(runner: Runner, base: str, branch: str) -> Iterator[Reference]:
    for name, commit in chain([("the original", base)], _repairs(runner, base, branch)):
        yield (several := _on_several_gpus(runner, name, commit))
        if not several.on_one_device:
            title, request = f"{name} on one {runner.sandbox.machine.kind} GPU", Request(one_device=True)
            trace = runner.run(commit, "before-one-gpu", f"Training {title}", request)
            yield replace(several, name=title, request=request, trace=trace)


def _repairs(runner: Runner, base: str, branch: str) -> Iterator[tuple[str, str]]:
    """Yields the name and commit of each repair that differs from the original and the branch."""
    sandbox, repository = runner.sandbox, runner.sandbox.repository
    trees = {repository.git("rev-parse", f"{commit}^{{tree}}") for commit in (base, branch)}
    commit = with_legacy_fixes(sandbox, base, branch)
    for name in _REPAIRS:
        if name != _REPAIRS[0]:
            commit = with_safe_fixes(sandbox, commit, ("legacy", "replication"))
        if (tree := repository.git("rev-parse", f"{commit}^{{tree}}")) not in trees:
            trees.add(tree)
            yield name, commit


def why_useless(runner: Runner, reference: Reference) -> str:
    """Empty if the reference trained, or is a script that only evaluates a model and did so."""
    trace, left_out = reference.trace, sorted(runner.sandbox.copy.left_out)
    if trace.first.steps or (trace.finished and trace.all("call")):
        return ""
    if trace.stalled:
        return f"The original made no step in {runner.sandbox.settings.timeout} s (--timeout)."
    if trace.finished:
        return f"{runner.command.script} ended without calling a model or changing a parameter."
    without = f" It ran without {some(left_out)}." if left_out else ""
    if lacking := missing.described(runner.sandbox, reference.commit, trace):
        return f"{lacking} The original failed before its first step: {trace.error}.{without}"
    if stand_ins := [event["what"] for event in trace.all("stand-in")]:
        without += f" It may need what is missing, in place of which it got {some(stand_ins, 2)}."
    if any(event.get("limit") == "batches" for event in trace.all("shortened")):
        without += " Its loaders were cut short, which may be the cause. With --run, that cut is undone."
    repaired = ", even with the fixes that are to make it run," * reference.is_repaired
    return f"The original{repaired} failed before its first step: {trace.error}.{without}"

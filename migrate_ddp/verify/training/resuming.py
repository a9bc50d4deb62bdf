"""Resumes each side from the other's checkpoint, through the script's own option."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from migrate_ddp.results import Difference
from migrate_ddp.verify.training.budget import OutOfTime
from migrate_ddp.verify.training.outcome import Outcome
from migrate_ddp.verify.training.runs import Runner
from migrate_ddp.verify.training.traces import Event, Trace
from migrate_ddp.wording import count

# The second step shows the optimizer's state, which the first has used.
_STEPS = 2
_ALIKE = "Both sides' checkpoints have the same keys and shapes, so each fits the other's model."
_NOT_RESTORED = "The branch does not load all that the original does, or not on every rank."


@dataclass(frozen=True)
class Resumed:
    summary: str = ""
    differences: tuple[Difference, ...] = ()


@dataclass(frozen=True)
class Resuming:
    runner: Runner
    base: str
    """The commit that the branch was compared with."""
    commit: str
    outcome: Outcome
    compare: Callable[[Runner, Trace], Outcome]
    """Runs the branch, and compares it with a run of the original."""

    def check(self) -> Resumed:
        original, branch = self.outcome.original, self.outcome.branch
        if not (original.finished and branch.finished and original.all("save") and branch.all("save")):
            return Resumed()
        if not original.all("resume option"):
            return Resumed(f"{_ALIKE} No run was resumed, since the script has no option such as --resume.")
        with suppress(OutOfTime):
            if not (self.runner.budget and self.runner.budget.is_half_spent):
                return self._resume()
        return Resumed(f"{_ALIKE} No run was resumed, for lack of time. Give the command with --run.")

    def _resume(self) -> Resumed:
        original, branch, written = self.outcome.original, self.outcome.branch, self.runner.sandbox.written
        old, new = (self._checkpoint(*it) for it in ((original, self.base), (branch, self.commit)))
        if not (old and new):
            return Resumed(f"{_ALIKE} No run was resumed, since no checkpoint was left in the project.")
        from_original, from_branch = (written[self.base], old[0]), (written[self.commit], new[0])
        with self._resuming(*from_branch) as runner:
            option = runner.command.call.removeprefix(self.runner.command.call).strip()
            resumed = self._run_original(runner, "the branch's")
            compared = self.compare(runner, resumed) if _has_resumed(resumed, written[self.commit]) else None
        if compared is None:
            return self._original_fails(resumed, from_original, option)
        if compared.differences:
            return Resumed(differences=(_on_resuming(compared.differences[0], option),))
        if not compared.branch.finished:
            return Resumed(f"{_ALIKE} With {option} the branch ran out of time (--timeout).")
        if not _has_resumed(compared.branch, written[self.commit]):
            return Resumed(differences=(Difference("resume", 0, option, "The branch loads no checkpoint."),))
        # A checkpoint that differs in nothing but its tensors' values needs no run of its own.
        if not old[1]["pickle"] or old[1]["pickle"] != new[1]["pickle"]:
            with self._resuming(*from_original) as runner:
                request = replace(self.outcome.request, ranks=len(branch.ranks), batch_norm_chunks=())
                title = "Resuming the branch from the original's checkpoint"
                request = replace(request, patience=resumed.patience)
                trace = runner.run(self.commit, "resume-after", title, request, like=resumed)
            if not trace.finished:
                detail = f"The branch cannot resume from the original's checkpoint: {trace.error}"
                return Resumed(differences=(Difference("resume", 0, option, detail),))
        steps = compared.steps.agreeing
        then = (
            f", and they match over {count(steps, 'more step')}"
            if steps
            else ". No step was compared after that"
        )
        return Resumed(f"With {option}, each side loads either side's checkpoint{then}.")

    def _original_fails(self, failed: Trace, own: tuple[Path, str], option: str) -> Resumed:
        """That counts against the branch only if the original can resume from its own checkpoint."""
        if failed.finished:
            return Resumed(f"{_ALIKE} No run was resumed, since {option} does not load one.")
        with self._resuming(*own) as runner:
            control = self._run_original(runner, "its own")
        if _has_resumed(control, own[0]):
            detail = f"The original cannot resume from the branch's checkpoint: {failed.error}"
            return Resumed(differences=(Difference("resume", 0, option, detail),))
        return Resumed(f"{_ALIKE} With {option} the original itself fails: {failed.error}.")

    def _run_original(self, runner: Runner, whose: str) -> Trace:
        title = f"Resuming the original from {whose} checkpoint"
        return runner.run(self.base, "resume-before", title, self.outcome.request)

    def _checkpoint(self, trace: Trace, commit: str) -> tuple[str, Event] | None:
        """The path in the project, and the `save` event, of the latest checkpoint among the fullest."""
        sandbox = self.runner.sandbox
        if commit not in sandbox.written:
            return None
        project = sandbox.written[commit] / sandbox.copy.project.relative_to(sandbox.copy.top.parent)
        files = {it.name: os.path.relpath(it, project) for it in sorted(sandbox.written[commit].rglob("*"))}
        saves = [it for it in reversed(trace.first.all("save")) if os.path.basename(it["path"]) in files]
        fullest = max(saves, key=lambda it: len(it["contents"]), default=None)
        return (files[os.path.basename(fullest["path"])], fullest) if fullest else None

    @contextmanager
    def _resuming(self, files: Path, checkpoint: str) -> Iterator[Runner]:
        """A runner whose runs start among the files of an earlier one, and have an epoch left to train."""
        runner, option = self.runner, self.outcome.original.all("resume option")[0]
        path = shlex.quote(os.path.join(".", os.path.relpath(checkpoint, runner.command.folder)))
        call = " ".join([runner.command.call, option["name"], *[path] * option["takes_path"]])
        limits = {name: most + (name == "epochs") for name, most in runner.limits.items()}
        with runner.sandbox.continuing(files):
            yield replace(
                runner, command=replace(runner.command, call=call), limits=limits, steps=_STEPS, done={}
            )


def _has_resumed(trace: Trace, files: Path) -> bool:
    loaded = {os.path.basename(event["path"]) for event in trace.all("load")}
    return trace.finished and any(file.name in loaded for file in files.rglob("*"))


def _on_resuming(difference: Difference, option: str) -> Difference:
    subject = f" ({difference.subject})" if difference.subject else ""
    is_state = difference.kind in ("gradient", "parameter", "buffer", "ranks")
    cause = _NOT_RESTORED if is_state else difference.cause
    return Difference("resume", 0, option, f"After resuming{subject}: {difference.detail}", cause)

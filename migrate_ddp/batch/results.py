"""What became of each repository. The summary's JSON is this data as it stands."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from codemods.results import Finding, Note, Problem, Rewrite
from migrate_ddp.report.outline import Tone, start_failure
from migrate_ddp.results import Report
from migrate_ddp.wording import description, place

Outcome = Literal[
    "failed",
    "needs a hand",
    "would be converted",
    "would be fixed",
    "converted but not verified",
    "fixed but not converted",
    "verified",
    "nothing to do",
]
"""Converted means that a training script runs on several ranks."""
TONES: dict[Outcome, Tone] = {
    "failed": "bad",
    "needs a hand": "doubtful",
    "would be converted": "plain",
    "converted but not verified": "plain",
    "would be fixed": "plain",
    "fixed but not converted": "plain",
    "verified": "good",
    "nothing to do": "plain",
}
_PENDING: tuple[Outcome, ...] = "would be converted", "would be fixed"
_REPLACED_BY = {
    "failed": ("partly verified", "passed"),
    "not verified": ("failed", "partly verified", "passed"),
    "partly verified": ("failed", "passed"),
    "passed": ("failed",),
}
_MOST_REASONS = 3


@dataclass(frozen=True)
class Result:
    name: str
    location: str
    outcome: Outcome = "failed"
    error: str = ""
    """Why the tool could not do its job. Empty if it was the verification that failed."""
    reasons: Sequence[str] = ()
    """The first few things that keep it from being "verified"."""
    project: str | None = None
    base: str | None = None
    branch: str | None = None
    verdict: str | None = None
    gpus: str | None = None
    fixed: dict[str, int] = field(default_factory=dict)
    """The number of findings, by rule."""
    remaining: dict[str, int] = field(default_factory=dict)
    problems: int = 0
    launch_commands: Sequence[str] = ()
    folder: str | None = None
    """Where the repository stores the report and the logs."""
    report: str | None = None
    """A copy of the HTML report, relative to the summary."""
    shared: str = ""
    reused: bool = False
    training_scripts: Sequence[str] = ()
    """Those that run on several ranks."""
    next_command: str = ""
    """The command that would improve the verdict."""
    command_source: str = ""
    """Where the training command was found, if none was given."""
    stand_ins: Sequence[str] = ()

    @property
    def left(self) -> int:
        return sum(self.remaining.values()) + self.problems

    def of_report(self, report: Report) -> "Result":
        verification, machine = report.verification, report.verification.machine
        reasons = [f"{test.name}: {test.effect}" for test in report.failing_tests]
        reasons += [f"{start_failure(start)} ({start.path})" for start in report.failing_starts]
        doubts = [it for it in verification.evidence if it.verdict != "passed" and report.branch]
        outcome: Outcome = (
            "verified" if verification.verdict == "passed" else _unverified(report.training_scripts)
        )
        if verification.verdict == "failed":
            outcome = "failed"
            reasons += [f"{it.name}: {it.summary}" for it in doubts if it.verdict == "failed"]
        elif report.needs_a_hand:
            outcome = "needs a hand"
        elif report.branch:
            reasons += dict.fromkeys(text for it in doubts for text in it.gaps or [it.summary])
        else:
            outcome = "nothing to do"
        if machine and machine.patch:
            reasons.append(f"Both sides had the patch {machine.patch}.")
        if not report.training_scripts and outcome not in ("failed", "needs a hand"):
            reasons = [*_kept(report.out_of_scope), *reasons]
        fixed = (finding for change in report.changes for finding in change.fixed)
        return replace(
            self._counted(outcome, reasons, fixed, report.remaining, report.problems),
            branch=report.branch,
            verdict=verification.verdict if report.branch else None,
            gpus=f"{machine.gpus} {machine.kind}" if machine else None,
            command_source=verification.training.command_source if verification.training else "",
            stand_ins=verification.training.stand_ins if verification.training else (),
            launch_commands=report.launch_commands,
            training_scripts=report.training_scripts,
            folder=report.folder,
            next_command=report.next_command,
        )

    def of_moved_branch(self) -> "Result":
        """A verdict holds for the commit that was verified, not for what has become of its branch."""
        reason = f"{self.branch} has changed since this report. Check it with `migrate-ddp verify`."
        outcome = _unverified(self.training_scripts) if self.outcome == "verified" else self.outcome
        moved = replace(self, outcome=outcome, verdict="not verified", gpus=None, next_command="")
        return replace(moved, reasons=[reason, *self.reasons])

    def of_later_verification(self, stored: dict[str, Any], commit: str | None) -> "Result":
        """What `verify` has stored for the same commit counts if it is a failure, or shows more."""
        verdict, machine = stored["verdict"], stored["verification"]["machine"]
        if stored["commit"] != commit or verdict not in _REPLACED_BY.get(self.verdict or "", ()):
            return self
        training = stored["verification"]["training"] or {}
        outcome: Outcome = "verified" if verdict == "passed" else _unverified(self.training_scripts)
        outcome = "failed" if verdict == "failed" else "needs a hand" if stored["needs_a_hand"] else outcome
        return replace(
            self,
            outcome=outcome,
            verdict=verdict,
            gpus=f"{machine['gpus']} {machine['kind']}" if machine else None,
            reasons=[f'A later `verify` replaced "{self.verdict}" in this report: see {stored["folder"]}.'],
            next_command=stored.get("next_command", ""),
            command_source=training.get("command_source", ""),
            stand_ins=training.get("stand_ins", ()),
        )

    def of_survey(self, rewrite: Rewrite) -> "Result":
        outcome: Outcome = "would be converted" if rewrite.training_scripts else "would be fixed"
        if rewrite.remaining or rewrite.problems:
            outcome = "needs a hand"
        elif not rewrite.steps:
            outcome = "nothing to do"
        fixed = (finding for step in rewrite.steps for finding in step.fixed)
        reasons = [] if rewrite.training_scripts or outcome == "needs a hand" else _kept(rewrite.notes)
        counted = self._counted(outcome, reasons, fixed, rewrite.remaining, rewrite.problems)
        return replace(counted, training_scripts=rewrite.training_scripts)

    def _counted(
        self,
        outcome: Outcome,
        reasons: Sequence[str],
        fixed: Iterable[Finding],
        remaining: Sequence[Finding],
        problems: Sequence[Problem],
    ) -> "Result":
        first_of_each_rule = {finding.rule: finding for finding in reversed(remaining)}
        items: list[Finding | Problem] = [*sorted(first_of_each_rule.values()), *problems]
        return replace(
            self,
            outcome=outcome,
            reasons=[*reasons, *(f"{description(item)} ({place(item)})" for item in items)][:_MOST_REASONS],
            fixed=dict(Counter(finding.rule for finding in fixed)),
            remaining=dict(Counter(finding.rule for finding in remaining)),
            problems=len(problems),
        )


def _unverified(training_scripts: Sequence[str]) -> Outcome:
    return "converted but not verified" if training_scripts else "fixed but not converted"


def _kept(notes: Sequence[Note]) -> list[str]:
    """Why a repository that has a DataParallel, or trains on one GPU, was not converted."""
    return [f"{note.message} ({place(note)})" for note in notes if "DataParallel" in note.message][:1]


@dataclass(frozen=True)
class Summary:
    repositories: Sequence[Result]
    notes: Sequence[str]
    dry_run: bool

    @property
    def groups(self) -> dict[Outcome, list[Result]]:
        """Every outcome that this kind of run can have, the most urgent first."""
        done: tuple[Outcome, ...] = "converted but not verified", "fixed but not converted", "verified"
        impossible = done if self.dry_run else _PENDING
        return {
            outcome: [result for result in self.repositories if result.outcome == outcome]
            for outcome in get_args(Outcome)
            if outcome not in impossible
        }

    def common_reason(self, outcome: Outcome) -> str:
        """What holds for a whole group, and so is said once."""
        results = self.groups[outcome]
        candidates = results[0].reasons if len(results) > 1 else ()
        return next((reason for reason in candidates if all(reason in it.reasons for it in results)), "")

    @property
    def exit_code(self) -> int:
        if any(result.error for result in self.repositories):
            return 2
        return int(any(self.groups.get(it) for it in ("failed", "needs a hand", *_PENDING)))

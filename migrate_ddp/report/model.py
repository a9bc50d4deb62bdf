"""The one result model. Every form of report is drawn from it, and its JSON is this data as it stands."""

from dataclasses import dataclass
from typing import Literal

from codemods.results import Finding, Problem

Verdict = Literal["passed", "partly verified", "not verified", "failed"]
Status = Literal["passed", "failed", "skipped", "missing", "not run"]
"""A test is `missing` from a run that had no such test, and `not run` if the run ended before its result."""
Effect = Literal["broken", "still failing", "flaky", "not compared", "fixed", "unchanged"]


@dataclass(frozen=True)
class Change:
    """One commit. Its findings point into the files as the commit before left them."""

    rule: str
    title: str
    why: str
    commit: str
    files: tuple[str, ...]
    fixed: tuple[Finding, ...]


@dataclass(frozen=True)
class Machine:
    python: str
    torch: str
    gpus: int
    kind: Literal["real", "virtual"]


@dataclass(frozen=True)
class ComparedTest:
    name: str
    effect: Effect
    before: Status
    after: Status
    error_before: str = ""
    error_after: str = ""


@dataclass(frozen=True)
class Evidence:
    """What one way of checking the branch showed, and in `gaps` what it could not show."""

    name: str
    verdict: Verdict
    summary: str
    gaps: tuple[str, ...] = ()


@dataclass(frozen=True)
class Verification:
    evidence: tuple[Evidence, ...]
    machine: Machine | None = None
    test_command: str = ""
    tests: tuple[ComparedTest, ...] = ()

    @classmethod
    def impossible(cls, reason: str) -> "Verification":
        return cls((Evidence("tests", "not verified", reason),))

    @property
    def verdict(self) -> Verdict:
        verdicts = {evidence.verdict for evidence in self.evidence}
        if "failed" in verdicts:
            return "failed"
        return verdicts.pop() if len(verdicts) == 1 else "partly verified"


@dataclass(frozen=True)
class Report:
    """Paths start at `project`. `branch` and `commit` are None when there was nothing to change."""

    project: str
    base: str
    branch: str | None
    commit: str | None
    changes: tuple[Change, ...]
    remaining: tuple[Finding, ...]
    problems: tuple[Problem, ...]
    launch_commands: tuple[str, ...]
    verification: Verification
    notes: tuple[str, ...]
    folder: str
    """Where this report and the logs of its runs are stored."""

    @property
    def failing_tests(self) -> tuple[ComparedTest, ...]:
        return tuple(test for test in self.verification.tests if test.effect in ("broken", "still failing"))

    @property
    def needs_a_hand(self) -> bool:
        failed = self.verification.verdict == "failed"
        return failed or bool(self.remaining or self.problems or self.failing_tests)

"""The one result model. Every form of report is drawn from it, and its JSON is this data as it stands."""

from dataclasses import dataclass
from typing import Literal

from codemods.results import Finding, Note, Problem

Verdict = Literal["passed", "partly verified", "not verified", "failed"]
Status = Literal["passed", "failed", "skipped", "missing", "not run"]
"""A test is `missing` from a run that had no such test, and `not run` if the run ended before its result."""
Effect = Literal["broken", "still failing", "flaky", "not compared", "fixed", "unchanged"]
StartEffect = Literal["broken", "crashes", "stops", "works"]
"""Only `broken` is the branch's doing. A converted script `crashes` at import, and anything else `stops`."""
START = "start"
"""The name of the evidence from importing modules and starting scripts."""
REPAIRED = "The original does not run at all, so the fixes that make it run were on both sides."
"""A gap that no command closes."""
DifferenceKind = Literal[
    "crash",
    "hang",
    "steps",
    "batch",
    "loss",
    "gradient",
    "parameter",
    "buffer",
    "ranks",
    "file",
    "output",
    "resume",
]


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
    protection: Literal["namespaces", "landlock"] | None = None
    """How the kernel kept the runs from the user's files."""
    network: bool = True
    """Whether the runs could reach other programs and hosts."""
    patch: str = ""
    """The file of `--patch`, which every run had on both sides, and which the branch does not hold."""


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
    files: tuple[str, ...] = ()
    """The changed files that this check ran."""
    next_command: str = ""
    """A shell command that would improve the verdict."""


@dataclass(frozen=True)
class TrainingStep:
    """One optimizer step on both sides. A figure is None where there is none, or it is not finite."""

    step: int
    loss_before: float | None
    loss_after: float | None
    """The mean over the ranks."""
    gradient_difference: float | None
    """The distance between the two sides' gradients, over the length of the original's. Often exactly 0."""
    parameter_difference: float | None
    tolerance: float | None
    """How large `gradient_difference` may be. Each tensor is also held to a tolerance of its own."""


@dataclass(frozen=True)
class Difference:
    """`step` counts from 1, and is 0 for what belongs to no step. `subject` is a tensor, a file or empty."""

    kind: DifferenceKind
    step: int
    subject: str
    detail: str
    cause: str = ""


@dataclass(frozen=True)
class LinesNotRun:
    """Converted lines of one file, numbered as on the branch, that did not run for the same `reason`."""

    path: str
    lines: tuple[int, ...]
    reason: str


@dataclass(frozen=True)
class Training:
    command_before: str
    command_after: str
    reference: str
    """What the branch was compared with, such as "the original on 2 GPUs"."""
    steps: tuple[TrainingStep, ...] = ()
    differences: tuple[Difference, ...] = ()
    held_fixed: tuple[str, ...] = ()
    script: str = ""
    original_error: str = ""
    """How the original crashes on several GPUs, if that is why it is not the reference."""
    seconds_before: float | None = None
    """The median time of a step, without that of the comparison's own work."""
    seconds_after: float | None = None
    sharded_at: tuple[str, ...] = ()
    """The lines at which a rank's model was given only its slice of the original's batch."""
    shortened: tuple[str, ...] = ()
    """What was cut down on both sides, such as "epochs = 3"."""
    command_source: str = ""
    """Where the command was found if no `--run` was given, such as "README.md, line 12"."""
    stand_ins: tuple[str, ...] = ()
    """The missing data sets and pretrained weights that seeded random ones replaced on both sides."""
    evaluation_calls: int = 0
    """How often the original called a model for evaluation once it had made a step."""
    checkpoints: int = 0
    """How often it called `torch.save`."""
    converted_lines: int = 0
    """How many statements the conversion changed, in the files that the training imported."""
    lines_not_run: tuple[LinesNotRun, ...] = ()
    resuming: str = ""
    """What was shown about loading the checkpoints. Empty if none was saved."""


@dataclass(frozen=True)
class Probe:
    """One changed module class. `before` and `after` say how it fared on replicas."""

    name: str
    path: str
    verdict: Verdict
    summary: str
    before: Status = "not run"
    after: Status = "not run"
    built_from: str = ""


@dataclass(frozen=True)
class Start:
    """One import of a changed module, or one start of a converted script as far as its argument parser."""

    path: str
    command: str
    effect: StartEffect
    error_before: str
    error_after: str
    missing_packages: tuple[str, ...] = ()
    """For a script that crashes, all that it imports and the interpreter lacks, by their import names."""


@dataclass(frozen=True)
class Verification:
    evidence: tuple[Evidence, ...]
    machine: Machine | None = None
    test_command: str = ""
    tests: tuple[ComparedTest, ...] = ()
    training: Training | None = None
    probes: tuple[Probe, ...] = ()
    starts: tuple[Start, ...] = ()

    @classmethod
    def impossible(cls, reason: str) -> "Verification":
        return cls((Evidence("tests", "not verified", reason),))

    @property
    def verdict(self) -> Verdict:
        """That the code starts can fail a branch, but is no evidence that it computes the same."""
        verdicts = {it.verdict for it in self.evidence if it.name != START or it.verdict == "failed"}
        if "failed" in verdicts:
            return "failed"
        return verdicts.pop() if len(verdicts) == 1 else "partly verified"

    def of_change(self, change: Change) -> tuple[Evidence, ...]:
        """The checks that ran a file of this change, with one entry for each class that was probed there."""
        files = set(change.files)
        runs = (it for it in self.evidence if it.name != "probes" and files.intersection(it.files))
        probes = (
            Evidence(f"probe of {it.name}", it.verdict, it.summary, files=(it.path,))
            for it in self.probes
            if it.path in files
        )
        return (*runs, *probes)


@dataclass(frozen=True)
class Strategy:
    name: Literal["exact", "sharded"]
    reasons: tuple[str, ...]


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
    verify_commands: tuple[str, ...] = ()
    """For each converted script that was not compared, the command that would compare it."""
    withheld: tuple[Change, ...] = ()
    """Fixes that were not applied, each as a commit beside the branch."""
    checked_out: bool = False
    """Whether the branch is the one in a work tree."""
    strategy: Strategy | None = None
    """None unless this run converted a script."""
    out_of_scope: tuple[Note, ...] = ()
    """Each DataParallel that is left on purpose, and each unreadable file that does not use torch."""
    training_scripts: tuple[str, ...] = ()
    """The scripts that train on several ranks."""

    @property
    def next_command(self) -> str:
        """The command that would improve the verdict, if one is known."""
        evidence, training = self.verification.evidence, self.verification.training
        if self.verification.verdict == "failed":
            commands = [it.next_command for it in evidence if it.verdict == "failed"]
        else:
            commands = [
                it.next_command for it in evidence if it.verdict != "passed" and it.gaps != (REPAIRED,)
            ]
            if training and training.stand_ins:
                commands += [it.next_command for it in evidence if it.name == "training"]
            if self.verification.verdict != "passed":
                commands += self.verify_commands
        return next(filter(None, commands), "")

    @property
    def failing_tests(self) -> tuple[ComparedTest, ...]:
        return tuple(test for test in self.verification.tests if test.effect == "broken")

    @property
    def failing_starts(self) -> tuple[Start, ...]:
        return tuple(start for start in self.verification.starts if start.effect in ("broken", "crashes"))

    @property
    def missing_packages(self) -> list[str]:
        return sorted({name for start in self.verification.starts for name in start.missing_packages})

    @property
    def needs_a_hand(self) -> bool:
        failed = self.verification.verdict == "failed"
        return failed or bool(self.remaining or self.problems or self.failing_tests or self.failing_starts)

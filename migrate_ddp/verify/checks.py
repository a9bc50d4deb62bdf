"""Every check of a branch against its base, and what none of them covered."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from codemods.options import SHELL_SUFFIXES
from migrate_ddp.results import Evidence, Probe, Training, Verification
from migrate_ddp.verify.probes.probing import record_calls, verify_by_probes
from migrate_ddp.verify.probes.targets import Target, find
from migrate_ddp.verify.probes.whole_batch import compare_calls, whole_batch_evidence
from migrate_ddp.verify.rule_commits import rules_behind
from migrate_ddp.verify.sandbox import Sandbox
from migrate_ddp.verify.starts.check import verify_by_starting
from migrate_ddp.verify.starts.ways import Way
from migrate_ddp.verify.testing.suite import verify_by_tests
from migrate_ddp.verify.training import coverage, labels
from migrate_ddp.verify.training.budget import OutOfTime
from migrate_ddp.verify.training.command import Command
from migrate_ddp.verify.training.comparison import verify_by_training
from migrate_ddp.verify.training.finding.search import Found, search
from migrate_ddp.verify.training.runs import Runner
from migrate_ddp.verify.training.shortening import shortened
from migrate_ddp.wording import some

_CODE = (".py", ".ipynb", *SHELL_SUFFIXES)


class Checks:
    """Checks branches that share a base and differ only in their conversion. No run is made twice."""

    def __init__(self, sandbox: Sandbox, base: str) -> None:
        self._sandbox, self._base = sandbox, base
        compare_calls(sandbox)
        run = sandbox.settings.run
        command = Command.parse(run, sandbox.repository.sources(base).files) if run else None
        self._runner = Runner(sandbox, command, ()) if command else None
        self.found: Found | None = None
        """The training command that was found, if none was given."""
        self._trained: dict[str, tuple[Evidence, Training | None] | None] = {}
        self.ways: dict[str, Way] = {}
        """How each converted script was started."""
        self._targets: dict[str, tuple[Sequence[Target], dict[str, Any]]] = {}

    def training(self, commit: str, entry_points: Sequence[str]) -> tuple[Evidence, Training | None] | None:
        """None if no command is given and no converted script trains."""
        if commit not in self._trained:
            self._probed(commit)
            self._trained[commit] = self._train(commit, entry_points)
        return self._trained[commit]

    def _train(self, commit: str, entry_points: Sequence[str]) -> tuple[Evidence, Training | None] | None:
        sandbox, base = self._sandbox, self._base
        changed = sandbox.repository.changed_files(base, commit)
        if not (self._runner or self.found):
            self.found = search(sandbox, base, commit, entry_points, changed)
            self._runner = self.found.runner if self.found else None
        if not self._runner:
            return (labels.untrained(self.found.candidate, self.found.reason), None) if self.found else None
        runner = replace(self._runner, watched=[*changed, self._runner.command.script])
        try:
            trained, training = verify_by_training(runner, base, commit)
        except OutOfTime as error:
            assert self.found
            return labels.untrained(self.found.candidate, str(error)), None
        if training:
            runner, original = shortened(runner, base, commit)  # from the runs that were made
            trained, training = labels.with_stand_ins(trained, training, original)
            if self.found:
                trained, training = labels.as_found(trained, training, self.found, original, commit)
        return _with_intended_changes(trained, training, sandbox, base, commit), training

    def all(self, commit: str, entry_points: Sequence[str]) -> Verification:
        sandbox, base = self._sandbox, self._base
        changed = sandbox.repository.changed_files(base, commit)
        targets, defaults = self._probed(commit)
        tested, on_ranks = verify_by_tests(sandbox, base, commit, changed, entry_points)
        evidence, training = list(tested.evidence), None
        scripts, trained_on_ranks = entry_points, ""
        compared = self.training(commit, entry_points)
        # A search that led nowhere takes nothing from tests that ran every script on ranks.
        if compared and (compared[1] or not self.found or not on_ranks.issuperset(entry_points)):
            trained, training = compared
            evidence[:0] = [trained, *coverage.evidence(training)]
            if training and training.command_after != training.command_before:
                entry_points = [path for path in entry_points if path != training.script]
                trained_on_ranks = training.script
        elif not evidence:
            summary = "The project has no tests. If it has, name their command with --test."
            evidence.append(Evidence("tests", "not verified", f"{summary} No converted script trains."))
        probes: tuple[Probe, ...] = ()
        if targets:
            probed, probes = verify_by_probes(sandbox, base, commit, targets, defaults)
            evidence.append(probed)
        evidence += _unchecked(evidence, changed, entry_points, on_ranks)
        evidence += whole_batch_evidence(sandbox, commit)
        started, starts, self.ways = verify_by_starting(sandbox, base, commit, scripts, trained_on_ranks)
        if started and started.summary not in (it.summary for it in evidence):
            evidence.append(started)
        has_run = any(sandbox.logs.iterdir())
        return replace(
            tested,
            evidence=tuple(evidence),
            machine=sandbox.machine if has_run else None,
            training=training,
            probes=probes,
            starts=starts,
        )

    def _probed(self, commit: str) -> tuple[Sequence[Target], dict[str, Any]]:
        """Call this before any run, so that each run records how the changed classes are used."""
        if commit not in self._targets:
            self._targets[commit] = find(self._sandbox.repository, self._base, commit)
            if len(self._targets) == 1 and self._targets[commit][0]:
                record_calls(self._sandbox, self._targets[commit][0])
        return self._targets[commit]


def _with_intended_changes(
    trained: Evidence, training: Training | None, sandbox: Sandbox, base: str, commit: str
) -> Evidence:
    """The fix of a silent fault changes what several GPUs compute, which is its purpose."""
    rules = rules_behind(sandbox.repository, base, commit)
    fixes = {made: rule.name for made, rule in rules.items() if rule.group == "replication"}
    kinds = {it.kind for it in training.differences} if training and not training.original_error else set()
    if not fixes or kinds.isdisjoint({"gradient", "parameter", "buffer"}):
        return trained
    advice = (
        f" If {some(list(dict.fromkeys(fixes.values())))} fixed a silent fault, that is intended: verify "
        f"with --base {list(fixes)[-1][:12]} to compare the rest."
    )
    return replace(trained, summary=trained.summary + advice * (list(fixes)[-1] != commit))


def _unchecked(
    evidence: Sequence[Evidence],
    changed: Sequence[str],
    entry_points: Sequence[str],
    on_ranks: frozenset[str],
) -> Iterator[Evidence]:
    if all(it.verdict == "not verified" for it in evidence):
        return
    if idle := [path for path in entry_points if path not in on_ranks]:
        yield Evidence("torchrun", "not verified", f"Nothing trained with {some(idle)} on several ranks.")
    known = {*idle, *(path for it in evidence for path in it.files)}
    if untouched := [path for path in changed if path.endswith(_CODE) and path not in known]:
        yield Evidence("other changes", "not verified", f"No test, probe or training ran {some(untouched)}.")

"""Runs the project's tests before and after the rewrite."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from migrate_ddp.results import ComparedTest, Verification
from migrate_ddp.verify.sandbox import Run, Sandbox
from migrate_ddp.verify.testing import evidence
from migrate_ddp.verify.testing.outcomes import WHOLE_COMMAND, Outcomes, compare

RETRIES = 3

_DEFINES_TESTS = re.compile(
    rb"^\s*(?:(?:async )?def test\w|class Test)|\b(?:pytest|unittest)\b", re.MULTILINE
)


def verify_by_tests(
    sandbox: Sandbox, base: str, commit: str, changed: Sequence[str], entry_points: Sequence[str]
) -> tuple[Verification, frozenset[str]]:
    """Returns the comparison, which is empty without tests, and the files that ran on several ranks."""
    settings = sandbox.settings
    command = settings.test or _pytest_command(sandbox.repository.sources(commit).files)
    if not command:
        return Verification(()), frozenset()
    if obstacle := sandbox.obstacle(needs_pytest=bool(re.search(r"\bpytest\b", command)), least_gpus=1):
        return Verification.impossible(obstacle), frozenset()

    suite = _Suite(sandbox, command, [*changed, *entry_points])
    before, _ = suite.run(base, "before")
    after, run = suite.run(commit, "after")
    tests = compare(before, after, settings.timeout)
    if run.exit.status is not None:
        tests = _with_flaky_marked(tests, suite, base, commit)
    out_of_time = [side for side, it in (("before", before), ("after", after)) if it.exit.status is None]
    judged = evidence.of_tests(tests, run, changed, out_of_time, settings.timeout)
    return Verification((judged,), test_command=command, tests=tuple(tests)), run.executed_on_ranks


@dataclass(frozen=True)
class _Suite:
    sandbox: Sandbox
    command: str
    watched: Sequence[str]

    def run(
        self, commit: str, side: str, attempt: int = 0, files: Sequence[str] = ()
    ) -> tuple[Outcomes, Run]:
        """Runs the tests, then runs those that need a process group again under torchrun."""
        outcomes, run = self._run(commit, side, attempt, files, on_ranks=False)
        if "torchrun" in self.command or run.exit.status is None:
            return outcomes, run
        if names := outcomes.needing_ranks:
            more, other = self._run(commit, side, attempt, names, on_ranks=True)
            return outcomes.with_results_of(more, names), run.joined(other)
        if not outcomes.tests and outcomes.of(WHOLE_COMMAND).needs_ranks:
            return self._run(commit, side, attempt, files, on_ranks=True)
        return outcomes, run

    def _run(
        self, commit: str, side: str, attempt: int, only: Sequence[str], on_ranks: bool
    ) -> tuple[Outcomes, Run]:
        sandbox, machine = self.sandbox, self.sandbox.machine
        events = sandbox.scratch / "test-events"
        events.write_bytes(b"")
        variables = {
            "MIGRATE_DDP_TESTS": json.dumps({"events": str(events), "attempt": attempt, "only": only}),
            "PYTEST_PLUGINS": f"migrate_ddp_watch.recorder,{os.environ.get('PYTEST_PLUGINS', '')}".rstrip(
                ","
            ),
        }
        command, log = self.command, f"tests-{side}"
        step = f"Testing {side} the rewrite on {machine.gpus} {machine.kind} GPUs"
        if on_ranks:
            command = shlex.join(sandbox.on_each_gpu("/bin/sh", "-c", command))
            step, log = f"{step} under torchrun", f"{log}-torchrun"
        if attempt:
            step, log = f"{step}, retry {attempt} of {RETRIES}", f"{log}-retry-{attempt}"
        with sandbox.progress(step) as update:

            def show_count() -> None:
                if started := events.read_bytes().count(b'["started"'):
                    update(f"test {started}")

            run = sandbox.run(commit, command, f"{log}.log", self.watched, variables, show_count)
        return Outcomes.read(events, run.exit), run


def _with_flaky_marked(
    tests: list[ComparedTest], suite: _Suite, base: str, commit: str
) -> list[ComparedTest]:
    """Reruns the broken tests with other seeds.

    A test is flaky if the branch ever gives the original's result, or the original gives the branch's.
    """
    suspects = {test.name: test for test in tests if test.effect == "broken"}
    for attempt in range(1, RETRIES + 1):
        for revision, side in ((commit, "after"), (base, "before")):
            if not suspects:
                break
            # Whole files are repeated, since their tests may depend on each other.
            files = (
                [] if WHOLE_COMMAND in suspects else sorted({name.partition("::")[0] for name in suspects})
            )
            outcomes, _ = suite.run(revision, side, attempt, files)
            suspects = {
                name: test
                for name, test in suspects.items()
                if outcomes.of(name).status != (test.before if side == "after" else test.after)
            }
    return [
        replace(test, effect="flaky") if test.effect == "broken" and test.name not in suspects else test
        for test in tests
    ]


def _pytest_command(files: Mapping[str, bytes]) -> str:
    """Returns the default test command, or "" if the project has no tests.

    Research code often has evaluation scripts called test_*.py. pytest is told to ignore those.
    """
    named_as_tests = [
        path
        for path in files
        if any(fnmatchcase(os.path.basename(path), pattern) for pattern in ("test_*.py", "*_test.py"))
    ]
    scripts = [
        path
        for path in named_as_tests
        if not _DEFINES_TESTS.search(files[path]) and {"test", "tests"}.isdisjoint(path.split("/"))
    ]
    configured_otherwise = any(re.search(r"(^|/)(tests/.*|conftest)\.py$", path) for path in files)
    if named_as_tests == scripts and not configured_otherwise:
        return ""
    return shlex.join(["python", "-m", "pytest", *(f"--ignore={path}" for path in scripts)])

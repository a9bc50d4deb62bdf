"""Reads the results of a test run, and compares two runs test by test."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from migrate_ddp.results import ComparedTest, Effect, Status
from migrate_ddp.verify.process import Exit, json_lines

WHOLE_COMMAND = "the test command"
"""Used as the test's name if the command is not pytest, or fails outside any test."""

# A test can report several times (teardown, subtests, ranks). The status that is last in this list wins.
_SEVERITY: list[Status] = ["not run", "skipped", "passed", "failed"]
# pytest's exit codes for failed tests, failed collection and no tests. Other events report those.
_EXPLAINED_EXITS = ("1", "2", "5")
_LACKS_RANKS = re.compile(
    r"environment variable \w+ expected|process group has not been initialized"
    r"|KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'"
)
_WANTS_RANKS = re.compile(r"torchrun|distributed\.(run|launch)|RANK|WORLD_SIZE|process group|\branks\b")


@dataclass(frozen=True)
class Outcome:
    status: Status
    error: str = ""

    @property
    def needs_ranks(self) -> bool:
        """Whether the error or the reason for skipping says that the test needs torchrun."""
        return bool((_WANTS_RANKS if self.status == "skipped" else _LACKS_RANKS).search(self.error))


@dataclass
class Outcomes:
    exit: Exit
    tests: dict[str, Outcome] = field(default_factory=dict)
    uncollected: dict[str, Outcome] = field(default_factory=dict)
    """Files and folders that were skipped or failed as a whole."""
    unfinished: set[str] = field(default_factory=set)
    pytest_exits: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, events: Path, exit: Exit) -> "Outcomes":
        """Parses the events that the pytest plugin `migrate_ddp_watch.recorder` wrote."""
        run = cls(exit)
        ranks, started, ended = 1, Counter[str](), Counter[str]()
        due = Counter[str]()  # on how many ranks each test has to end
        for event, name, error in json_lines(events.read_bytes()):
            if event == "finished":
                run.pytest_exits.append(name)
            elif event == "ranks":
                ranks = int(name)
            elif event == "ended":
                ended[name] += 1
                due[name] = ranks
            elif event.startswith("collection "):
                run.uncollected[name] = Outcome(event.removeprefix("collection "), error)
            elif event in ("collected", "started"):
                run.tests.setdefault(name, Outcome("not run"))
                started[name] += event == "started"
            else:
                known = run.tests.get(name, Outcome("not run"))
                run.tests[name] = max(known, Outcome(event, error), key=lambda it: _SEVERITY.index(it.status))
        for name in due - ended:
            if run.of(name).status == "passed":
                run.tests[name] = run._of_collector(name) or Outcome("not run")
        run.unfinished = set(started - ended)
        if exit.status is not None:
            run.fail_unfinished(f"the process ended during this test, with exit code {exit.status}")
        return run

    def fail_unfinished(self, error: str) -> None:
        self.tests.update(dict.fromkeys(self.unfinished, Outcome("failed", error)))

    @property
    def needing_ranks(self) -> list[str]:
        """The tests and files that failed or were skipped because they need torchrun."""
        return [name for name, outcome in {**self.tests, **self.uncollected}.items() if outcome.needs_ranks]

    def with_results_of(self, on_ranks: "Outcomes", names: list[str]) -> "Outcomes":
        """These results, except that those for `names` come from a run under torchrun."""

        def merged(mine: dict[str, Outcome], theirs: dict[str, Outcome]) -> dict[str, Outcome]:
            kept = {name: it for name, it in mine.items() if name not in names}
            return kept | {name: it for name, it in theirs.items() if any(_is_under(name, n) for n in names)}

        return Outcomes(
            self.exit if on_ranks.exit.status is not None else on_ranks.exit,
            {name: self.tests[name] for name in names if name in self.tests}
            | merged(self.tests, on_ranks.tests),
            merged(self.uncollected, on_ranks.uncollected),
            self.unfinished | on_ranks.unfinished,
            self.pytest_exits,
        )

    @property
    def is_pytest(self) -> bool:
        return bool(self.tests or self.uncollected or self.pytest_exits)

    def of(self, name: str) -> Outcome:
        if name in self.tests:
            return self.tests[name]
        if name == WHOLE_COMMAND:
            return self._of_command()
        return self._of_collector(name) or Outcome("not run" if self.exit.status is None else "missing")

    def _of_collector(self, name: str) -> Outcome | None:
        return next((it for collector, it in self.uncollected.items() if _is_under(name, collector)), None)

    def _of_command(self) -> Outcome:
        if self.exit.status == 0:
            return Outcome("passed")
        if self.exit.status is None or self.unfinished or set(self.pytest_exits) & set(_EXPLAINED_EXITS):
            return Outcome("not run")
        return Outcome("failed", f"exit code {self.exit.status}: {self.exit.last_line}"[:300])


def compare(before: Outcomes, after: Outcomes, timeout: int) -> list[ComparedTest]:
    # A timeout counts as a hang only if the original needed less than half of the limit.
    if after.exit.status is None and before.exit.status is not None and before.exit.seconds < timeout / 2:
        error = f"did not finish in {timeout} s"
        after = replace(after, tests=dict(after.tests), unfinished=after.unfinished or {WHOLE_COMMAND})
        after.fail_unfinished(error)
    names = list({**before.tests, **after.tests})
    names += [
        collector
        for collector in {**before.uncollected, **after.uncollected}
        if not any(_is_under(name, collector) for name in names)
    ]
    command_failed = "failed" in (before.of(WHOLE_COMMAND).status, after.of(WHOLE_COMMAND).status)
    if WHOLE_COMMAND not in names and (command_failed or not (before.is_pytest or after.is_pytest)):
        names.append(WHOLE_COMMAND)
    return [_compared(name, before, after) for name in names]


def _compared(name: str, before: Outcomes, after: Outcomes) -> ComparedTest:
    old, new = before.of(name), after.of(name)
    if old.status == "missing" and before.of(WHOLE_COMMAND).status == "failed" and not before.tests:
        old = before.of(WHOLE_COMMAND)  # pytest could not even start, as with a broken conftest.py
    effect = _effect(old.status, new.status)
    if name == WHOLE_COMMAND and after.tests.get(name):
        effect = "broken"
    return ComparedTest(name, effect, old.status, new.status, old.error, new.error)


def _effect(before: Status, after: Status) -> Effect:
    if "not run" in (before, after):
        return "not compared"
    if before == "failed":
        return "fixed" if after == "passed" else "still failing" if after == "failed" else "not compared"
    # A test that passed before and is now skipped or missing counts as broken.
    return "broken" if after == "failed" or (before == "passed" and after != "passed") else "unchanged"


def _is_under(name: str, collector: str) -> bool:
    return name == collector or collector in ("", ".") or name.startswith((f"{collector}::", f"{collector}/"))

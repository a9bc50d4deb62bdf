"""The two ways in: `check` finds faults, and `rewrite` also fixes them. Neither touches the disk."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, islice

from codemods import rules
from codemods.analysis.project import Project
from codemods.analysis.reading import read
from codemods.analysis.source import Source
from codemods.analysis.syntax import module_of
from codemods.diagnose import diagnose
from codemods.options import Options
from codemods.results import Analysis, Finding, Problem, Rewrite, Step
from codemods.rules.base import Rule

_MAX_ROUNDS = 4
_MAX_PASSES = 4


@contextmanager
def _without_collector() -> Iterator[None]:
    """Syntax trees are millions of objects that stay alive: searching them for garbage doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def index(files: Mapping[str, bytes], options: Options) -> tuple[Project, list[Problem]]:
    results = [read(path, content) for path, content in files.items()]
    sources = {result.path: result for result in results if isinstance(result, Source)}
    problems = [result for result in results if isinstance(result, Problem)]
    project = Project(sources, frozenset(problem.path for problem in problems), options)
    return project, [problem for problem in problems if options.only is None or problem.path in options.only]


def check(files: Mapping[str, bytes], options: Options) -> Analysis:
    """Find the faults in a project, given as the content of each file by its relative path."""
    with _without_collector():
        project, problems = index(files, options)
        findings: list[Finding] = []
        for rule in rules.enabled(options):
            found, failures = diagnose(rule, project)
            findings += found
            problems += failures
    return Analysis(tuple(sorted(findings)), tuple(sorted(problems)))


def rewrite(files: Mapping[str, bytes], options: Options) -> Rewrite:
    """Fix a project rule by rule, each on the result of the one before, until nothing changes."""
    with _without_collector():
        run = _Run(*index(files, options))
        enabled = rules.enabled(options)
        for rule in islice(cycle(enabled), _MAX_ROUNDS * len(enabled)):
            if rule.name in run.remaining:
                break
            run.fix(rule)
        entry_points = {module_of(call).path for call in run.project.calls_to("ddp_support.setup")}
    remaining = sorted(finding for findings in run.remaining.values() for finding in findings)
    return Rewrite(
        tuple(run.steps), tuple(remaining), tuple(sorted(set(run.problems))), tuple(sorted(entry_points))
    )


class _Run:
    def __init__(self, project: Project, problems: list[Problem]) -> None:
        self.project, self.problems = project, problems
        self.steps: list[Step] = []
        self.remaining: dict[str, list[Finding]] = {}
        """What is left, for each rule that has seen the files as they are now."""

    def fix(self, rule: Rule) -> None:
        for attempt in range(_MAX_PASSES + 1):
            found, failures = diagnose(rule, self.project)
            self.problems += failures
            allowed = self.project.options.unsafe_fixes
            due = {finding: fix for finding, fix in found.items() if fix and (fix.safe or allowed)}
            if not due or attempt == _MAX_PASSES:
                self.remaining[rule.name] = list(found)
                return
            from codemods.editing.apply import apply  # loads LibCST, which only a rewrite needs

            changed, undone = apply(self.project, list(dict.fromkeys(due.values())))
            for finding, fix in due.items():
                if fix in undone:
                    message = f"the fix for {rule.name} was undone: {undone[fix]}"
                    self.problems.append(Problem(finding.path, finding.line, message))
            if not changed:
                self.remaining[rule.name] = [replace(f, fix=None) if f in due else f for f in found]
                return
            self._record(rule, [finding for finding, fix in due.items() if fix not in undone], changed)

    def _record(self, rule: Rule, fixed: list[Finding], changed: dict[str, Source]) -> None:
        earlier = (
            self.steps.pop() if self.steps and self.steps[-1].rule == rule.name else Step(rule.name, (), {})
        )
        changes = earlier.changes | {path: source.content for path, source in changed.items()}
        self.steps.append(Step(rule.name, (*earlier.fixed, *sorted(fixed)), changes))
        project = self.project
        self.project = Project({**project.sources, **changed}, project.unreadable, project.options)
        self.remaining.clear()

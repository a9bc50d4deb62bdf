"""The two ways in: `check` finds faults, and `rewrite` also fixes them. Neither touches the disk."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

from codemods import rules
from codemods.analysis.project import Project
from codemods.analysis.reading import read
from codemods.analysis.source import Source
from codemods.analysis.syntax import module_of
from codemods.diagnose import diagnose
from codemods.editing.edits import Fix
from codemods.options import Options
from codemods.proposals import Choose, Keys, Preview, Proposal, together
from codemods.results import Analysis, Finding, Problem, Rewrite, Step
from codemods.rules.base import Rule

_MAX_ROUNDS = 4
_MAX_PASSES = 4


def index(files: Mapping[str, bytes], options: Options) -> tuple[Project, list[Problem]]:
    results = [read(path, content) for path, content in files.items()]
    sources = {result.path: result for result in results if isinstance(result, Source)}
    problems = [result for result in results if isinstance(result, Problem)]
    project = Project(sources, frozenset(problem.path for problem in problems), options)
    return project, [problem for problem in problems if options.only is None or problem.path in options.only]


def check(files: Mapping[str, bytes], options: Options) -> Analysis:
    """Find the faults in a project, given as the content of each file by its relative path."""
    project, problems = index(files, options)
    findings: list[Finding] = []
    for rule in rules.enabled(options):
        found, failures = diagnose(rule, project)
        findings += found
        problems += failures
    return Analysis(tuple(sorted(findings)), tuple(sorted(problems)))


def rewrite(files: Mapping[str, bytes], options: Options, choose: Choose | None = None) -> Rewrite:
    """Fix a project rule by rule, each on the result of the one before, until nothing changes."""
    run = _Run(*index(files, options), choose, Keys(files))
    enabled = rules.enabled(options)
    for rule in islice(cycle(enabled), _MAX_ROUNDS * len(enabled)):
        if rule.name in run.remaining:
            break
        run.fix(rule)
    for rule in enabled:  # fixes that never settle must not hide what is left
        if rule.name not in run.remaining:
            run.remaining[rule.name] = run.diagnose(rule)
    entry_points = {module_of(call).path for call in run.project.calls_to("ddp_support.setup")}
    withheld = tuple(run.withheld())
    return Rewrite(
        steps=tuple(run.steps),
        remaining=tuple(sorted(finding for findings in run.remaining.values() for finding in findings)),
        problems=tuple(sorted(set(run.problems))),
        entry_points=tuple(sorted(entry_points)),
        withheld=withheld,
    )


def load() -> None:
    """Load now what a rewrite loads on first use, for a program that forks for each project."""
    import codemods.editing.apply  # noqa: F401
    from codemods.editing.bundle import bundle

    bundle(())


def _apply(project: Project, fixes: Iterable[Fix]) -> tuple[dict[str, Source], dict[Fix, str]]:
    from codemods.editing.apply import apply  # loads LibCST, which only a rewrite needs

    return apply(project, list(dict.fromkeys(fixes)))


def _preview(project: Project, fixes: Iterable[Fix]) -> Preview:
    changed, _ = _apply(project, fixes)
    before = {path: project.sources[path].content for path in changed if path in project.sources}
    return Preview(before, {path: source.content for path, source in changed.items()})


class _Run:
    def __init__(self, project: Project, problems: list[Problem], choose: Choose | None, keys: Keys) -> None:
        self.project, self.problems, self._choose, self._keys = project, problems, choose, keys
        self.steps: list[Step] = []
        self.remaining: dict[str, dict[Finding, Fix | None]] = {}
        """What is left, for each rule that has seen the files as they are now."""

    def diagnose(self, rule: Rule) -> dict[Finding, Fix | None]:
        found, failures = diagnose(rule, self.project)
        self.problems += failures
        return found

    def fix(self, rule: Rule) -> None:
        for attempt in range(_MAX_PASSES + 1):
            found = self.diagnose(rule)
            due = self._due({finding: fix for finding, fix in found.items() if fix})
            if not due or attempt == _MAX_PASSES:
                self.remaining[rule.name] = found
                return
            changed, undone = _apply(self.project, due.values())
            for finding, fix in due.items():
                if fix in undone:
                    message = f"the fix for {rule.name} was undone: {undone[fix]}"
                    self.problems.append(Problem(finding.path, finding.line, message))
            if not changed:
                others = {finding: fix for finding, fix in found.items() if finding not in due}
                self.remaining[rule.name] = others | {replace(finding, fix=None): None for finding in due}
                return
            self._record(rule, [finding for finding, fix in due.items() if fix not in undone], changed)

    def withheld(self) -> Iterator[Step]:
        for rule, found in self.remaining.items():
            fixes = {finding: fix for finding, fix in found.items() if fix}
            if fixes and (changes := _preview(self.project, fixes.values()).after):
                yield Step(rule, tuple(sorted(fixes)), changes)

    def _due(self, fixes: dict[Finding, Fix]) -> dict[Finding, Fix]:
        project = self.project
        allowed = {finding: fix for finding, fix in fixes.items() if fix.safe or project.options.unsafe_fixes}
        if self._choose is None:
            return allowed
        keys = {finding: self._keys.of(finding, project.sources[finding.path].content) for finding in fixes}
        chosen: set[Finding] = set()
        for group in together(fixes, keys):
            proposal = Proposal(
                findings=tuple(group),
                keys=frozenset(keys[finding] for finding in group),
                by_default=all(finding in allowed for finding in group),
                preview=partial(_preview, project, [fixes[finding] for finding in group]),
            )
            if self._choose(proposal):
                chosen.update(group)
        return {finding: fix for finding, fix in fixes.items() if finding in chosen}

    def _record(self, rule: Rule, fixed: list[Finding], changed: dict[str, Source]) -> None:
        earlier = (
            self.steps.pop() if self.steps and self.steps[-1].rule == rule.name else Step(rule.name, (), {})
        )
        changes = earlier.changes | {path: source.content for path, source in changed.items()}
        self.steps.append(Step(rule.name, (*earlier.fixed, *sorted(fixed)), changes))
        sources, unreadable, options = self.project.sources, self.project.unreadable, self.project.options
        # An index is full of cycles. It is freed before the next is made, which would otherwise count as old.
        del self.project
        gc.collect(0)
        self.project = Project({**sources, **changed}, unreadable, options)
        self.remaining.clear()

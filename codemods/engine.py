"""The entry points: `check` finds faults, and `rewrite` also fixes them. Neither touches the disk."""

import gc
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, replace
from functools import partial
from itertools import chain, cycle, islice

from codemods import rules
from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import Source
from codemods.analysis.source.reading import read
from codemods.analysis.source.syntax import module_of
from codemods.diagnose import diagnose
from codemods.editing.edits import Fix, helpers_by_path
from codemods.options import SHELL_SUFFIXES, Options
from codemods.proposals import Choose, Keys, Preview, Proposal, together
from codemods.results import Analysis, Finding, Note, Problem, Rewrite, RuleFixes
from codemods.rules.base import Rule
from codemods.rules.ddp.scripts.entry_points import entry_points
from codemods.rules.ddp.sharded_step import RULE as SHARDING

_MAX_ROUNDS = 4
_MAX_PASSES = 4
_TORCH = re.compile(rb"torch|DataParallel|\.cuda\(|\.data\[0\]")


def index(files: Mapping[str, bytes], options: Options) -> tuple[Project, list[Problem]]:
    results = [read(path, content) for path, content in files.items()]
    sources = {result.path: result for result in results if isinstance(result, Source)}
    problems = [result for result in results if isinstance(result, Problem)]
    project = Project(sources, frozenset(problem.path for problem in problems), options)
    wanted = (problem for problem in problems if options.only is None or problem.path in options.only)
    return project, [
        it if _concerns_torch(project, it.path, files[it.path]) else Note(*astuple(it)) for it in wanted
    ]


def _concerns_torch(project: Project, path: str, content: bytes) -> bool:
    """Whether an unreadable file may matter: it, or a file that imports it, uses torch."""
    if not path.endswith(".py"):
        return path.endswith(SHELL_SUFFIXES)
    importers = (module.content for module in project.importers.get(path, ()))
    return any(map(_TORCH.search, [content.replace(b"\0", b""), *importers]))  # UTF-16 has such bytes


def _split_notes(problems: Iterable[Problem]) -> tuple[tuple[Problem, ...], tuple[Note, ...]]:
    distinct = set(problems)
    notes = {it for it in distinct if isinstance(it, Note)}
    return tuple(sorted(distinct - notes)), tuple(sorted(notes))


def check(files: Mapping[str, bytes], options: Options) -> Analysis:
    """Find the faults in a project, given as the content of each file by its relative path."""
    # With `only`, the edits decide whether a finding can be fixed, since they may lie in another file.
    project, problems = index(files, replace(options, findings_only=options.only is None))
    findings: list[Finding] = []
    for rule in rules.enabled(options):
        found, failures = diagnose(rule, project)
        findings += found
        problems += failures
    return Analysis(tuple(sorted(findings)), *_split_notes(problems))


def rewrite(files: Mapping[str, bytes], options: Options, choose: Choose | None = None) -> Rewrite:
    """Fix a project rule by rule, each on the result of the one before, until nothing changes."""
    project, problems = index(files, options)
    project.options = replace(options, converted=_converted(project))
    run = _Run(project, problems, choose, Keys(files))
    del project  # the run frees each index when it makes the next
    enabled = rules.enabled(options)
    for rule in islice(cycle(enabled), _MAX_ROUNDS * len(enabled)):
        if rule.name in run.remaining:
            break
        run.fix(rule)
    for rule in enabled:  # fixes that never settle must not hide what is left
        if rule.name not in run.remaining:
            run.remaining[rule.name] = run.diagnose(rule)
    converted = _converted(run.project)
    # Without `shard`, a loop that is not sharded is no finding.
    not_sharded = {} if options.shard else run.remaining.pop(SHARDING.name, {})
    training = (
        [it.script.path for it in run.project.fact(entry_points) if it.is_converted and it.trains]
        if converted
        else []
    )
    withheld = tuple(run.withheld())
    failures, notes = _split_notes(chain(run.problems, *run.notes.values()))
    return Rewrite(
        steps=tuple(run.steps),
        remaining=tuple(sorted(finding for findings in run.remaining.values() for finding in findings)),
        problems=failures,
        entry_points=tuple(sorted(converted)),
        withheld=withheld,
        notes=notes,
        not_sharded=tuple(sorted(not_sharded)),
        training_scripts=tuple(training),
    )


def _converted(project: Project) -> frozenset[str]:
    return frozenset(module_of(call).path for call in project.calls_to("ddp_support.setup"))


def load() -> None:
    """Loads LibCST and parses the support code now, so that forked workers need not each do it."""
    import codemods.editing.apply  # noqa: F401
    from codemods.editing.bundle import bundle

    bundle(())


class _Run:
    def __init__(self, project: Project, problems: list[Problem], choose: Choose | None, keys: Keys) -> None:
        self.project, self.problems, self._choose, self._keys = project, problems, choose, keys
        self.steps: list[RuleFixes] = []
        self.remaining: dict[str, dict[Finding, Fix | None]] = {}
        """The unfixed findings of each rule that has run since the last edit."""
        self.notes: dict[str, tuple[Note, ...]] = {}
        self._helpers: dict[str, set[str]] | None = None

    def _expected_helpers(self) -> dict[str, set[str]]:
        """The helpers that each file is going to need. This runs every rule, so it is cached."""
        if self._helpers is None:
            project = self.project
            fixes = {
                fix for rule in rules.enabled(project.options) for fix in diagnose(rule, project)[0].values()
            }
            self._helpers = helpers_by_path(
                it for it in fixes if it and (it.safe or project.options.unsafe_fixes)
            )
        return self._helpers

    def _apply(self, fixes: Iterable[Fix]) -> tuple[dict[str, Source], dict[Fix, str]]:
        from codemods.editing.apply import apply  # loads LibCST, which only a rewrite needs

        return apply(self.project, list(dict.fromkeys(fixes)), self._expected_helpers)

    def _preview(self, fixes: Iterable[Fix]) -> Preview:
        changed, sources = self._apply(fixes)[0], self.project.sources
        before = {path: sources[path].content for path in changed if path in sources}
        return Preview(before, {path: source.content for path, source in changed.items()})

    def diagnose(self, rule: Rule) -> dict[Finding, Fix | None]:
        found, failures = diagnose(rule, self.project)
        problems, self.notes[rule.name] = _split_notes(failures)
        self.problems += problems
        return found

    def fix(self, rule: Rule) -> None:
        for attempt in range(_MAX_PASSES + 1):
            found = self.diagnose(rule)
            due = self._due({finding: fix for finding, fix in found.items() if fix})
            if not due or attempt == _MAX_PASSES:
                self.remaining[rule.name] = found
                return
            changed, undone = self._apply(due.values())
            for finding, fix in due.items():
                if fix in undone:
                    message = f"the fix for {rule.name} was undone: {undone[fix]}"
                    self.problems.append(Problem(finding.path, finding.line, message))
            if not changed:
                others = {finding: fix for finding, fix in found.items() if finding not in due}
                self.remaining[rule.name] = others | {replace(finding, fix=None): None for finding in due}
                return
            self._record(rule, [finding for finding, fix in due.items() if fix not in undone], changed)

    def withheld(self) -> Iterator[RuleFixes]:
        for rule, found in self.remaining.items():
            fixes = {finding: fix for finding, fix in found.items() if fix}
            if fixes and (changes := self._preview(fixes.values()).after):
                yield RuleFixes(rule, tuple(sorted(fixes)), changes)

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
                preview=partial(self._preview, [fixes[finding] for finding in group]),
            )
            if self._choose(proposal):
                chosen.update(group)
        return {finding: fix for finding, fix in fixes.items() if finding in chosen}

    def _record(self, rule: Rule, fixed: list[Finding], changed: dict[str, Source]) -> None:
        earlier = (
            self.steps.pop()
            if self.steps and self.steps[-1].rule == rule.name
            else RuleFixes(rule.name, (), {})
        )
        changes = earlier.changes | {path: source.content for path, source in changed.items()}
        self.steps.append(RuleFixes(rule.name, (*earlier.fixed, *sorted(fixed)), changes))
        sources, unreadable, options = self.project.sources, self.project.unreadable, self.project.options
        # An index is full of reference cycles. Free it now, while it is in the youngest generation.
        del self.project
        gc.collect(0)
        self.project = Project({**sources, **changed}, unreadable, options)
        self.remaining.clear()

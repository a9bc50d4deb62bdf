"""The code that a report shows: its changes as diffs, and the lines that are left to do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from posixpath import basename

from markupsafe import Markup

from codemods.analysis.inference.project import SUPPORT_FILE
from codemods.results import Finding
from migrate_ddp.git.repository import Repository
from migrate_ddp.report import diffs
from migrate_ddp.results import Change, Evidence, Report

_MOST_LINES = 50_000


@dataclass(frozen=True)
class FileDiff:
    path: str
    safeties: list[str]
    lines_by_message: dict[str, list[int]]
    hunks: list[list[diffs.Row]]
    is_new: bool

    @property
    def is_support(self) -> bool:
        return basename(self.path) == SUPPORT_FILE

    @property
    def added(self) -> int:
        return sum(row.changed and row.new is not None for hunk in self.hunks for row in hunk)

    @property
    def removed(self) -> int:
        return sum(row.changed and row.old is not None for hunk in self.hunks for row in hunk)


@dataclass(frozen=True)
class ShownChange:
    change: Change
    applied: bool
    evidence: Sequence[Evidence]
    files: list[FileDiff]

    @property
    def safeties(self) -> list[str]:
        return _safeties(self.change.fixed)


def shown_changes(repository: Repository, report: Report) -> Iterator[ShownChange]:
    last = report.base
    for change in report.changes:
        yield _shown(repository, report, change, last, applied=True)
        last = change.commit
    if report.commit not in (None, last):
        files = tuple(repository.changed_files(last, report.commit))
        title = "Commits that were added to the branch" if report.changes else "The branch's changes"
        yield _shown(repository, report, Change("", title, "", report.commit, files, ()), last, applied=True)
    for change in report.withheld:
        yield _shown(repository, report, change, f"{change.commit}^", applied=False)


def excerpts(repository: Repository, report: Report) -> dict[Finding, Markup]:
    """The line of each finding that is left, from the checkout if that has its file."""
    if not (paths := {finding.path for finding in report.remaining}):
        return {}
    contents = {path: file.read_bytes() for path in paths if (file := repository.project / path).is_file()}
    if paths - contents.keys():
        contents = repository.sources(report.commit or report.base).files | contents
    lines = {path: diffs.lines_of(path, contents[path]) for path in paths}
    return {it: diffs.excerpt(it.path, lines[it.path], it.line) for it in report.remaining}


def _shown(repository: Repository, report: Report, change: Change, parent: str, applied: bool) -> ShownChange:
    differences = repository.differences(parent, change.commit)
    contents = repository.blobs(sha for pair in differences.values() for sha in pair if sha)
    by_path = {path: list(group) for path, group in groupby(sorted(change.fixed), lambda it: it.path)}
    files = []
    for path, pair in differences.items():
        sides = [contents[sha] if sha else b"" for sha in pair]
        is_shown = all(b"\0" not in side and side.count(b"\n") <= _MOST_LINES for side in sides)
        old, new = (diffs.lines_of(path, side) if is_shown else [] for side in sides)
        messages: dict[str, list[int]] = {}
        for finding in by_path.get(path, ()):
            messages.setdefault(finding.message, []).append(finding.line)
        safeties = _safeties(by_path.get(path, change.fixed))
        files.append(FileDiff(path, safeties, messages, list(diffs.hunks(path, old, new)), pair[0] is None))
    # That the support file ran says nothing about this change: all of them share it.
    own = replace(change, files=tuple(file.path for file in files if not file.is_support))
    evidence = report.verification.of_change(own) if applied else ()
    return ShownChange(change, applied, evidence, sorted(files, key=lambda file: file.is_support))


def _safeties(findings: Sequence[Finding]) -> list[str]:
    return sorted({finding.fix for finding in findings if finding.fix})

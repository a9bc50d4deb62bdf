"""`check`, `diff` and `fix`, which work on files and never run them."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import click

from codemods.results import Finding, Note, Problem, Rewrite
from migrate_ddp import progress
from migrate_ddp.cli import options
from migrate_ddp.project import discovery, interpreter, settings
from migrate_ddp.wording import count, description, place

Item = TypeVar("Item", bound=Finding | Problem)

_paths = click.argument("paths", nargs=-1, type=click.Path(path_type=Path))


@click.command()
@_paths
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json", "sarif", "github"]),
    default="text",
    show_default=True,
)
@options.rule_choice
@options.unsafe_fixes
@options.single_gpu
@options.strategy
@options.python
def check(paths: Sequence[Path], form: str, python: str | None, **overrides: Any) -> None:
    """List the findings.

    Each folder named is one project; a file is read along with the project around it.
    """
    from migrate_ddp.project import analysis
    from migrate_ddp.report import findings as forms

    chosen, start = interpreter.choose(python), Path.cwd()
    if form in ("sarif", "github"):  # code hosts know files by their paths in the repository
        start = discovery.work_tree_top(start) or start
    findings: list[Finding] = []
    problems: list[Problem] = []
    notes: list[Note] = []
    files = 0
    with progress.when_slow("Checking") as update:
        for sources in discovery.read_projects(paths or [Path()]):
            update(sources.root.name)
            result = analysis.check(sources, settings.load(sources.root, overrides), chosen)
            findings += _as_seen_from(start, result.findings, sources.root)
            problems += _as_seen_from(start, result.problems, sources.root)
            notes += _as_seen_from(start, result.notes, sources.root)
            files += len(sources.named or sources.files)
    if form == "json":
        click.echo(forms.as_json(findings), nl=False)
    elif form == "sarif":
        click.echo(forms.as_sarif(findings, [*problems, *notes], start), nl=False)
    elif form == "github":
        click.echo(click.format_filename(forms.as_annotations(findings, [*problems, *notes])), nl=False)
    else:
        _show(findings)
    _show(notes, err=True)
    _conclude(f"Read {count(files, 'file')}: {count(len(findings), 'finding')}.", findings, problems)


@click.command()
@_paths
@options.rule_choice
@options.unsafe_fixes
@options.single_gpu
@options.strategy
@options.python
def diff(paths: Sequence[Path], python: str | None, **overrides: Any) -> None:
    """Print the fixes as a patch for `git apply`."""
    from migrate_ddp.git import patch

    results = _rewritten(paths, python, overrides)
    for sources, result in results:
        top = discovery.work_tree_top(sources.root) or sources.root
        prefix = "".join(f"{part}/" for part in sources.root.relative_to(top).parts)
        click.echo(patch.unified(sources.files, result.changes, prefix), nl=False)
    _conclude_rewrites("Would fix", results, pending=any(result.changes for _, result in results))


@click.command()
@_paths
@options.rule_choice
@options.unsafe_fixes
@options.single_gpu
@options.strategy
@options.python
def fix(paths: Sequence[Path], python: str | None, **overrides: Any) -> None:
    """Apply the fixes in place, without verifying them."""
    from migrate_ddp.project import writing

    results = _rewritten(paths, python, overrides)
    writing.apply(
        {sources.root / path: old for sources, _ in results for path, old in sources.files.items()},
        {sources.root / path: new for sources, result in results for path, new in result.changes.items()},
    )
    _conclude_rewrites("Fixed", results)


def _rewritten(
    paths: Sequence[Path], python: str | None, overrides: dict[str, Any]
) -> list[tuple[discovery.Sources, Rewrite]]:
    from migrate_ddp.project import analysis

    chosen = interpreter.choose(python)
    with progress.when_slow("Rewriting"):
        projects = list(discovery.read_projects(paths or [Path()]))
        discovery.require_disjoint(projects)
        return [
            (sources, analysis.rewrite(sources, settings.load(sources.root, overrides), chosen))
            for sources in projects
        ]


def _conclude_rewrites(
    verb: str, results: Sequence[tuple[discovery.Sources, Rewrite]], pending: bool = False
) -> None:
    from migrate_ddp.report.checkout_lines import CheckoutLines

    remaining: list[Finding] = []
    problems: list[Problem] = []
    for sources, result in results:
        lines = CheckoutLines(sources.root, result.changes)
        remaining += _as_seen_from(Path.cwd(), lines.of(result.remaining), sources.root)
        problems += _as_seen_from(Path.cwd(), result.problems, sources.root)
        _show(_as_seen_from(Path.cwd(), lines.of(result.notes), sources.root), err=True)
    fixed = sum(len(step.fixed) for _, result in results for step in result.steps)
    files = sum(len(result.changes) for _, result in results)
    _show(remaining, err=True)
    summary = f"{verb} {count(fixed, 'finding')} in {count(files, 'file')}; {len(remaining)} left."
    _conclude(summary, remaining, problems, pending)


def _conclude(
    summary: str, findings: Sequence[Finding], problems: Sequence[Problem], pending: bool = False
) -> None:
    _show(problems, err=True)
    for safety, command in (("safe", "fix"), ("unsafe", "fix --unsafe-fixes")):
        if fixable := sum(finding.fix == safety for finding in findings):
            summary += f" {fixable} can be fixed with `migrate-ddp {command}`."
    if problems:
        summary += f" The result is incomplete: {count(len(problems), 'error')}."
    click.echo(summary, err=True)
    sys.exit(1 if findings or problems or pending else 0)


def _show(items: Sequence[Finding | Problem], err: bool = False) -> None:
    for item in items:
        line = f"{click.style(place(item), bold=True)}: {description(item)}"
        click.echo(click.format_filename(line), err=err)


def _as_seen_from(here: Path, items: Sequence[Item], root: Path) -> list[Item]:
    files = (root / item.path for item in items)
    shown = (file.relative_to(here) if file.is_relative_to(here) else file for file in files)
    return [replace(item, path=file.as_posix()) for item, file in zip(items, shown, strict=True)]

"""`batch`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from migrate_ddp.cli import branch, options, sharing


@click.command()
@click.argument("targets", nargs=-1, metavar="TARGET...")
@click.option(
    "--from",
    "files",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A list of targets, one a line, or a TOML file with options for each.",
)
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="migrate-ddp-batch",
    show_default=True,
    help="The folder for the summary, the reports and the clones.",
)
@click.option(
    "--jobs",
    type=click.IntRange(min=1),
    default=min(4, os.cpu_count() or 1),
    metavar="N",
    help="Repositories at a time.  [default: one for each core, up to 4]",
)
@click.option(
    "--time-limit",
    type=click.IntRange(min=1),
    default=7200,
    show_default=True,
    metavar="SECONDS",
    help="Time limit for each repository.",
)
@click.option(
    "--dry-run", is_flag=True, help="Only survey: write nothing, and run none of the projects' code."
)
@branch.setting_options
@options.unsafe_fixes
@options.strategy
@branch.no_verify
@sharing.options
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text", show_default=True)
def batch(
    targets: Sequence[str],
    files: Sequence[Path],
    output: Path,
    jobs: int,
    time_limit: int,
    dry_run: bool,
    no_verify: bool,
    push: bool,
    pr: bool,
    form: str,
    **overrides: Any,
) -> None:
    """Migrate many repositories, and write one summary.

    A TARGET is a repository, a git URL, or a folder of repositories. A rerun redoes only those that
    changed. Verification runs the projects' code.
    """
    branch.require_git()
    from importlib.metadata import version

    from rich.console import Console

    from migrate_ddp.batch import display, migration, pages, run
    from migrate_ddp.batch.targets import Targets

    found = Targets(targets, files, overrides)
    with run.folder(output, dry_run) as folder:
        plan = migration.Plan(folder, dry_run, not no_verify, push, pr, version("migrate-ddp"))
        summary = run.run(found, plan, jobs, time_limit)
        if not dry_run:
            pages.write(summary, folder)
    if form == "json":
        click.echo(pages.as_json(summary), nl=False)
    else:
        display.show(summary, output, Console())
    if not dry_run:
        click.echo(f"Summary: {click.format_filename(output / 'summary.html')}", err=form == "json")
    sys.exit(summary.exit_code)

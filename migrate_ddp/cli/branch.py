"""`migrate`, `verify` and `demo`, which work on a branch and run the project's code."""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from migrate_ddp import progress
from migrate_ddp.cli import options, sharing
from migrate_ddp.errors import Refusal
from migrate_ddp.injected.virtual_gpu import MAX_GPUS
from migrate_ddp.project import interpreter, settings

if TYPE_CHECKING:
    from migrate_ddp.migration.pipeline import Job
    from migrate_ddp.results import Report


def setting_options(command: options.Command) -> options.Command:
    default = settings.Settings
    shared = (
        click.option(
            "--branch", metavar="NAME", help=f"The migration's branch.  [default: {default.branch}]"
        ),
        click.option(
            "--gpus",
            type=click.IntRange(1, MAX_GPUS),
            metavar="N",
            help=f"GPUs to verify on: real if there are enough, else virtual.  [default: {default.gpus}]",
        ),
        click.option(
            "--test", metavar="CMD", help="The shell command that runs the tests.  [default: pytest]"
        ),
        click.option(
            "--run", metavar='"SCRIPT ARGS"', help="Train with this script before and after, and compare."
        ),
        click.option(
            "--patch",
            type=click.Path(exists=True, dir_okay=False, resolve_path=True),
            help="A `git diff` that both sides get for verification, and that stays out of the branch.",
        ),
        click.option(
            "--steps",
            type=click.IntRange(min=1),
            metavar="N",
            help=f"Optimizer steps after which --run is stopped.  [default: {default.steps}]",
        ),
        click.option(
            "--launcher", metavar="CMD", help='A command that starts each run, such as "srun --gpus 2".'
        ),
        click.option(
            "--timeout",
            type=click.IntRange(min=1),
            metavar="SECONDS",
            help=f"Time limit for each run.  [default: {default.timeout}]",
        ),
        click.option(
            "--shorten/--no-shorten",
            default=None,
            help="Cut epochs and loaders down, so that --steps reach a checkpoint.  [default: shorten]",
        ),
        click.option(
            "--network", is_flag=True, default=None, help="Let the project's code reach the network."
        ),
        click.option(
            "--allow-unprotected",
            is_flag=True,
            default=None,
            help="Run the project's code even where nothing can keep it from changing your files.",
        ),
        options.python,
        options.rule_choice,
        options.single_gpu,
    )
    for option in reversed(shared):
        command = option(command)
    return command


def job_options(command: options.Command) -> options.Command:
    forms = click.Choice(["text", "markdown", "json"])
    command = click.option("--format", "form", type=forms, default="text", show_default=True)(command)
    return click.argument("repo", default=".")(setting_options(command))


no_verify = click.option(
    "--no-verify", is_flag=True, help="Make the branch without running any of the project's code."
)


@click.command()
@job_options
@options.unsafe_fixes
@options.strategy
@no_verify
@sharing.options
def migrate(
    repo: str, python: str | None, form: str, no_verify: bool, push: bool, pr: bool, **overrides: Any
) -> None:
    """Rewrite, compare before and after, and make a branch.

    REPO is a folder in a git repository, or a git URL to clone. Your checkout is not touched.
    Verification runs the project's code.
    """
    job = open_job(repo, python, overrides)
    share = sharing.prepare(job.repository, push, pr)
    from migrate_ddp.migration import pipeline

    report = pipeline.migrate(job, verify=not no_verify)
    present(report, form)
    share(report)
    sys.exit(int(report.needs_a_hand))


@click.command()
@job_options
@click.option("--base", metavar="REF", help="The original.  [default: where the branch left HEAD]")
@click.option(
    "--own-path",
    metavar='"ARGS"',
    help="Compare the script's own distributed path: torchrun starts --run with these arguments added.",
)
def verify(repo: str, python: str | None, form: str, base: str | None, **overrides: Any) -> None:
    """Compare a branch with its base, whoever made it.

    Exits with 2 if nothing could be verified, or not the training that --run asks for.
    Verification runs the project's code.
    """
    job = open_migration(repo, python, overrides)
    from migrate_ddp.migration import pipeline

    report = pipeline.verify(job, base)
    present(report, form)
    verdicts = [it.verdict for it in report.verification.evidence if it.name == "training"]
    is_unverified = "not verified" in (report.verification.verdict, *verdicts)
    sys.exit(1 if report.needs_a_hand else 2 if is_unverified else 0)


@click.command()
@click.argument("folder", required=False, type=click.Path(path_type=Path))
@click.option("--python", metavar="EXE", help="An interpreter with torch and pytest.  [default: this tool's]")
def demo(folder: Path | None, python: str | None) -> None:
    """Migrate a bundled example, with no GPU, data or network.

    The example is created in FOLDER, by default a new temporary one, and is left there to look at.
    """
    require_git()
    from migrate_ddp.migration import demo as example
    from migrate_ddp.migration import pipeline

    python = python or sys.executable
    example.require_torch(interpreter.choose(python))
    folder = folder or Path(tempfile.mkdtemp(prefix="migrate-ddp-demo-"))
    example.create(folder)
    click.echo(f"{example.INTRODUCTION}\n$ migrate-ddp migrate {folder} --run {example.SCRIPT}")
    # The example is ours, and writes only into its own folder.
    job = open_job(str(folder), python, {"run": example.SCRIPT, "allow_unprotected": True})
    report = pipeline.migrate(job)
    example.show(job.repository, report)
    _name_stored_report(report)
    sys.exit(int(report.needs_a_hand or report.verification.verdict != "passed"))


def require_git() -> None:
    # Checked before GitPython is imported, which fails at length without it.
    if not shutil.which("git"):
        raise Refusal("git is not installed. `migrate-ddp fix` works without it.")


def open_job(repo: str, python: str | None, overrides: dict[str, Any]) -> "Job":
    require_git()
    from migrate_ddp.git import repository
    from migrate_ddp.migration import pipeline

    chosen, folder = interpreter.choose(python), Path(repo)
    if repository.is_url(repo):
        with progress.shown("Cloning"):
            folder = repository.clone(repo)
    opened = repository.Repository(folder)
    return pipeline.Job(opened, settings.load(opened.project, overrides), chosen, progress.shown)


def open_migration(repo: str, python: str | None, overrides: dict[str, Any]) -> "Job":
    """For a branch that exists: the one that --branch names, or else the latest."""
    job = open_job(repo, python, overrides)
    from migrate_ddp.git.branches import latest

    name = overrides["branch"] or latest(job.repository, job.settings.branch)
    return replace(job, settings=replace(job.settings, branch=name))


def present(report: "Report", form: str) -> None:
    from rich.console import Console

    from migrate_ddp.report import markdown, store, terminal

    if form == "text":
        terminal.show(report, Console())
    else:
        render = store.as_json if form == "json" else markdown.render
        click.echo(click.format_filename(render(report)), nl=False)
    _name_stored_report(report, err=form != "text")


def _name_stored_report(report: "Report", err: bool = False) -> None:
    click.echo(f"\nReport: {click.format_filename(Path(report.folder, 'report.html'))}", err=err)

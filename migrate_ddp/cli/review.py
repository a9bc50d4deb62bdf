"""`review`."""

import sys
from typing import Any

import click

from migrate_ddp.cli import branch, options, sharing


@click.command()
@branch.job_options
@options.strategy
@branch.no_verify
@sharing.options
def review(repo: str, form: str, no_verify: bool, push: bool, pr: bool, **overrides: Any) -> None:
    """Accept or drop each change, then rebuild the branch.

    Decisions are kept for later runs, and commits that you added to the branch are kept on it.
    Verification runs the project's code.
    """
    given = {name for name, value in overrides.items() if value not in (None, ())}
    job = branch.open_migration(repo, overrides.pop("python"), overrides)
    share = sharing.prepare(job.repository, push, pr, rebuilt=True)
    from migrate_ddp.migration import review as reviewing

    report = reviewing.review(job, given, verify=not no_verify)
    branch.present(report, form)
    share(report)
    sys.exit(int(report.needs_a_hand))

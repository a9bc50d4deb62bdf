"""`--push` and `--pr`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from migrate_ddp.cli.options import Command

if TYPE_CHECKING:
    from migrate_ddp.git.repository import Repository
    from migrate_ddp.results import Report


def options(command: Command) -> Command:
    push = click.option("--push", is_flag=True, help="Push the branch.")
    pr = click.option("--pr", is_flag=True, help="Push the branch and open a pull request with gh.")
    return push(pr(command))


def prepare(
    repository: "Repository", push: bool, pr: bool, rebuilt: bool = False
) -> Callable[["Report"], None]:
    """What to call once the branch is made."""
    if not (push or pr):
        return lambda _report: None
    from migrate_ddp.git.publishing import Publisher

    sharing = Publisher(repository, pr)
    return lambda report: click.echo(sharing.share(Path(report.folder), rebuilt), err=True)

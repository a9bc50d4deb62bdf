"""Options that several commands share. One that is left out is None or empty, and a setting decides."""

from collections.abc import Callable
from typing import TypeVar

import click

from migrate_ddp.project.settings import STRATEGIES

Command = TypeVar("Command", bound=Callable[..., object])


def _split_commas(_context: click.Context, _option: object, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for value in values for name in value.replace(",", " ").split())


def rule_choice(command: Command) -> Command:
    for name, purpose in (("--ignore", "Leave out these"), ("--select", "Run only these")):
        text = f"{purpose} rules or groups, separated by commas."
        command = click.option(name, multiple=True, metavar="RULES", callback=_split_commas, help=text)(
            command
        )
    return command


unsafe_fixes = click.option(
    "--unsafe-fixes/--no-unsafe-fixes",
    default=None,
    help="Also apply fixes that can change results, parameters() or checkpoint keys.",
)
single_gpu = click.option(
    "--single-gpu/--no-single-gpu",
    default=None,
    help="Also convert training scripts that never used DataParallel, and keep their results on one GPU.",
)
strategy = click.option(
    "--strategy",
    type=click.Choice(STRATEGIES),
    help="Sharded trains each rank on its slice of a batch. Auto does so in the loops that allow it, and "
    "is exact otherwise.  [default: auto]",
)
python = click.option(
    "--python",
    metavar="EXE",
    help="The project's interpreter or environment.  [default: the active environment, else this tool's]",
)

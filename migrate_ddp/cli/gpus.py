"""`run`."""

import os
import shutil
import signal

import click

from migrate_ddp.errors import Refusal
from migrate_ddp.injected import virtual_gpu


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--gpus", type=click.IntRange(1, virtual_gpu.MAX_GPUS), default=2, show_default=True, metavar="N"
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(gpus: int, command: tuple[str, ...]) -> None:
    """Run a command on virtual GPUs.

    For example: migrate-ddp run --gpus 2 -- python train.py
    """
    if not shutil.which(command[0]):
        hint = f"; try `python {command[0]}`" if command[0].endswith(".py") else ""
        raise Refusal(f"{command[0]} is not a command{hint}")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
    os.execvpe(command[0], command, virtual_gpu.environment(gpus, os.environ))

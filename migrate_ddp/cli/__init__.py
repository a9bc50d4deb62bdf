"""The command line. Commands import what is slow to load only when they run."""

import signal
import sys
import traceback
from typing import Any

import click

from migrate_ddp.cli import batch, branch, files, gpus, review, rules
from migrate_ddp.errors import Refusal


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Keep exit code 1 for findings: whatever stops the tool itself gives 2."""
        # Being terminated unwinds like Ctrl-C, so that files are restored and temporary folders go.
        # A signal that is ignored, as under nohup, stays so.
        endings = [it for it in signal.Signals if it.name in ("SIGTERM", "SIGHUP")]
        endings = [it for it in endings if signal.getsignal(it) == signal.SIG_DFL]
        for ending in endings:
            signal.signal(ending, signal.default_int_handler)
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            sys.exit(130)
        except (Refusal, OSError) as error:
            click.echo(f"error: {error}", err=True)
        except Exception:
            click.echo(f"{traceback.format_exc()}error: this is a bug in migrate-ddp", err=True)
        finally:
            for ending in endings:
                signal.signal(ending, signal.SIG_DFL)
        sys.exit(2)


@click.group(
    cls=_Commands,
    commands=[
        branch.migrate,
        branch.verify,
        branch.demo,
        review.review,
        batch.batch,
        files.check,
        files.diff,
        files.fix,
        gpus.run,
        rules.rules,
        rules.explain,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="migrate-ddp")
def main() -> None:
    """Make a PyTorch repository replication-safe and convert it to DistributedDataParallel.

    Exit codes: 0 nothing left to do, 1 findings remain or verification failed, 2 the tool could not do
    its job.
    """

"""Shares out the machine's real GPUs, so that no two verifications use the same one."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from migrate_ddp.batch.pool import Step
from migrate_ddp.project import scratch
from migrate_ddp.project.interpreter import Interpreter
from migrate_ddp.verify import machine


@contextmanager
def reserved(
    wanted: int, interpreter: Interpreter, locks: Path, tell: Callable[[Step], None]
) -> Iterator[None]:
    """Show this process only GPUs that it has to itself, or none if the machine has too few."""
    with scratch.folder() as empty:
        present = machine.probe(interpreter, empty).real_gpus
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(present)))
    names = [name.strip() for name in visible.split(",")[:present]]
    held: list[str] = []
    with ExitStack() as stack:
        if present >= wanted:
            tell(Step("Waiting for free GPUs", timed=False))
            files = {
                name: stack.enter_context(open(locks / f"gpu-{names.index(name)}", "w")) for name in names
            }
            # One process reserves at a time, or two could each hold half of the GPUs that they need.
            with open(locks / "gpu-queue", "w") as queue:
                fcntl.flock(queue, fcntl.LOCK_EX)
                while len(held) < wanted:
                    for name, file in files.items():
                        if name not in held and len(held) < wanted:
                            with suppress(BlockingIOError):
                                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                                held.append(name)
                    time.sleep(0.2)
            tell(Step("Verifying"))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(held)
        yield

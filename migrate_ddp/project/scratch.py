"""Temporary folders that are removed even if this process is killed."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_REMOVE = 'chmod -R u+rwX "$1"; rm -rf "$1"'
# A shell waits for a line from us. If we die instead, it gives our child processes a second to end.
_WAIT_AND_REMOVE = f"read -r line || sleep 1; {_REMOVE}"


def remove(path: Path) -> None:
    """Like `rm -rf`, but also removes read-only folders. Links are not followed."""
    subprocess.run(["/bin/sh", "-c", _REMOVE, "sh", path], stderr=subprocess.DEVNULL)


@contextmanager
def folder(parent: Path | None = None) -> Iterator[Path]:
    """Yields a new temporary folder."""
    path = Path(tempfile.mkdtemp(prefix="migrate-ddp-", dir=parent)).resolve()
    cleaner = subprocess.Popen(
        ["/bin/sh", "-c", _WAIT_AND_REMOVE, "sh", path],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield path
    finally:
        cleaner.communicate(b"\n")

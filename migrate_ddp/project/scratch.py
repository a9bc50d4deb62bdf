"""Temporary folders that go even if this process is killed."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_REMOVE = 'chmod -R u+rwX "$1"; rm -rf "$1"'
# The pipe closes without a line only if this process dies. The pause lets the project's processes end first.
_JANITOR = f"read -r line || sleep 1; {_REMOVE}"


def remove(path: Path) -> None:
    """Also what a run has made read-only. Links are not followed."""
    subprocess.run(["/bin/sh", "-c", _REMOVE, "sh", path], stderr=subprocess.DEVNULL)


@contextmanager
def folder(parent: Path | None = None) -> Iterator[Path]:
    path = Path(tempfile.mkdtemp(prefix="migrate-ddp-", dir=parent)).resolve()
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, "sh", path],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield path
    finally:
        janitor.communicate(b"\n")

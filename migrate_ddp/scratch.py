"""Temporary folders that go even if this process is killed."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The pipe closes without a line only if this process dies. The pause lets the project's processes end first.
_JANITOR = 'read -r line || { sleep 1; chmod -R u+rwX "$1"; rm -rf "$1"; }'


@contextmanager
def folder(parent: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="migrate-ddp-", dir=parent, ignore_cleanup_errors=True) as name:
        path = Path(name).resolve()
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

"""Writes a set of changes to disk: all of them, or none."""

import os
import secrets
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from codemods.analysis.inference.project import SUPPORT_FILE
from migrate_ddp.errors import Refusal


def apply(read: Mapping[Path, bytes], changes: Mapping[Path, bytes]) -> None:
    """Writes `changes`. Refuses if a file no longer holds what was `read` from it."""
    try:
        with ExitStack() as cleanup, ExitStack() as undo:
            # New contents and backups are written first, so that a full disk cannot stop us halfway.
            staged, backups = {}, {}
            # The support file goes first: if SIGKILL stops the renames, the files that import it work.
            for path, content in sorted(changes.items(), key=lambda item: item[0].name != SUPPORT_FILE):
                _require_as_read(path, read.get(path))
                staged[path] = _write_beside(path, content, cleanup)
                if path in read:
                    backups[path] = _write_beside(path, read[path], cleanup)
            for path, temporary in staged.items():
                undo.callback(_restore, path, temporary, backups.get(path))
                os.replace(temporary, path)
            undo.pop_all()
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}. No file was changed.") from error


def _require_as_read(file: Path, content: bytes | None) -> None:
    if file.resolve() != file:
        cause = "is reached through a link"
    elif content is None and file.exists():
        cause = "is in the way of a new file, and was not read (is it ignored by git?)"
    elif content is not None and file.read_bytes() != content:
        cause = "was changed by something else meanwhile"
    else:
        return
    raise Refusal(f"{file} {cause}. No file was changed.")


def _write_beside(file: Path, content: bytes, cleanup: ExitStack) -> Path:
    temporary = file.with_name(f".migrate-ddp-{secrets.token_hex(8)}")
    cleanup.callback(temporary.unlink, missing_ok=True)
    with temporary.open("xb") as stream:
        if file.exists():
            _copy_owner(file, temporary)
            shutil.copymode(file, temporary)
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    return temporary


def _copy_owner(file: Path, temporary: Path) -> None:
    """Keeps the file's owner, since in a container `fix` often runs as root on a user's files."""
    if hasattr(os, "chown"):
        for owner in (-1, file.stat().st_uid):  # anyone in the group may set the group
            with suppress(OSError):
                os.chown(temporary, owner, file.stat().st_gid)


def _restore(file: Path, staged: Path, backup: Path | None) -> None:
    if staged.exists():
        return
    if backup:
        os.replace(backup, file)
    else:
        file.unlink()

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
    """Replace the files that were `read` with their `changes`, and add the new ones."""
    try:
        with ExitStack() as spare_files, ExitStack() as undo:
            # Everything that takes space is written first, so going ahead or back needs only renames.
            staged, backups = {}, {}
            # Only SIGKILL or a power cut can stop the renames halfway. With the support file first, every
            # file that was replaced by then can still be imported.
            for path, content in sorted(changes.items(), key=lambda item: item[0].name != SUPPORT_FILE):
                _require_as_read(path, read.get(path))
                staged[path] = _write_beside(path, content, spare_files)
                if path in read:
                    backups[path] = _write_beside(path, read[path], spare_files)
            for path, spare in staged.items():
                undo.callback(_restore, path, spare, backups.get(path))
                os.replace(spare, path)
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


def _write_beside(file: Path, content: bytes, spare_files: ExitStack) -> Path:
    spare = file.with_name(f".migrate-ddp-{secrets.token_hex(8)}")
    spare_files.callback(spare.unlink, missing_ok=True)
    with spare.open("xb") as stream:
        if file.exists():
            _copy_owner(file, spare)
            shutil.copymode(file, spare)
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    return spare


def _copy_owner(file: Path, spare: Path) -> None:
    """In a container, `fix` often runs as root on a user's files."""
    if hasattr(os, "chown"):
        for owner in (-1, file.stat().st_uid):  # anyone in the group may set the group
            with suppress(OSError):
                os.chown(spare, owner, file.stat().st_gid)


def _restore(file: Path, staged: Path, backup: Path | None) -> None:
    if staged.exists():
        return
    if backup:
        os.replace(backup, file)
    else:
        file.unlink()

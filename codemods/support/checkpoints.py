"""Checkpoints, which are written atomically."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
from contextlib import contextmanager, suppress
from typing import Any, Iterator

import torch

from .effects import _delaying, once
from .job import is_distributed


@contextmanager
def _replacing(path: Any) -> Iterator[Any]:
    """Yields a temporary path, and afterwards renames that file to `path`."""
    target = os.path.realpath(path)
    folder, is_old = os.path.dirname(target), os.path.exists(target)
    if not os.access(folder, os.W_OK) or (is_old and not os.path.isfile(target)):
        yield path
        return
    with _delaying(signal.SIGINT, signal.SIGTERM), tempfile.TemporaryDirectory("", ".ddp-", folder) as drafts:
        with open(draft := os.path.join(drafts, os.path.basename(path)), "wb") as file:
            with suppress(OSError):
                shutil.copystat(target, draft)
                os.chown(draft, -1, os.stat(target).st_gid)
            yield draft
            os.fsync(file)
        (shutil.copyfile if is_old and os.stat(target).st_nlink > 1 else os.replace)(draft, target)


def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """torch.save on rank 0. Whatever interrupts it, the file is the whole old one or the whole new one."""

    def write() -> None:
        with _replacing(f) as draft:
            torch.save(obj, draft, *args, **kwargs)

    if is_distributed() and isinstance(f, (str, os.PathLike)):
        once(write)
    else:
        once(torch.save, obj, f, *args, **kwargs)

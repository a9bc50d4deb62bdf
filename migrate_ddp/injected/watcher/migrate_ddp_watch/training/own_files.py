"""Tells the project's files from those of its libraries."""

from __future__ import annotations

import os
import sys
import traceback

from .trace import REQUEST


def is_own(file: str) -> bool:
    return file.startswith(REQUEST["project"]) or [file] == getattr(sys, "argv", [])[:1]


def is_called_by_project(*skipped: str) -> bool:
    """Whether the nearest caller outside the watcher and the `skipped` packages is the project's code."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("migrate_ddp_watch", "_migrate_ddp_virtual_gpu", *skipped):
            return is_own(frame.f_code.co_filename)
    return False


def as_written(path: str) -> str:
    """A path without the temporary folder that holds the copy of the project."""
    return os.path.relpath(path) if path.startswith(os.path.dirname(REQUEST["project"])) else path

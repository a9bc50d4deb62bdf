"""Tells the project's files from those of its libraries."""

from __future__ import annotations

import os
import sys

from .trace import REQUEST


def is_own(file: str) -> bool:
    return file.startswith(REQUEST["project"]) or [file] == getattr(sys, "argv", [])[:1]


def as_written(path: str) -> str:
    """A path without the temporary folder that holds the copy of the project."""
    return os.path.relpath(path) if path.startswith(os.path.dirname(REQUEST["project"])) else path

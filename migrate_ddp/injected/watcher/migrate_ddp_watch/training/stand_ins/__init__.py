"""Seeded random replacements for data sets and pretrained weights that are not on this machine.

Each depends on its name alone, so it is the same in every run and on every rank. None draws from the
program's generators. The libraries are patched when the program imports them, and never imported for it.
"""

from __future__ import annotations

from . import archives, folders, own_folders, weights


def install() -> None:
    archives.install()
    folders.install()
    own_folders.install()
    weights.install()

"""Restricts this process with Landlock, which needs no privileges and also works in a container."""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from typing import Sequence

from .libc import call, forgo_new_privileges

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _MAKE_AND_REMOVE, _MOVE, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000
_ABSTRACT_SOCKETS, _SIGNALS = 1, 2


def _version() -> int:
    return call("syscall", _CREATE_RULESET, None, 0, 1)


def restrict_writes(own: Sequence[str], network: bool) -> None:
    """Lets this process and its children create, change and remove files only in the folders `own`."""
    version = _version()
    writing = _WRITE_FILE | _TRUNCATE * (version >= 3)
    everything = writing | _MAKE_AND_REMOVE | _MOVE * (version >= 2)
    scopes = (_SIGNALS | _ABSTRACT_SOCKETS * (not network)) * (version >= 6)
    # CUDA writes to /dev/nvidia*, and to /proc to name its threads.
    _restrict(everything, scopes, {"/dev": writing, "/proc": writing, **dict.fromkeys(own, everything)})


def restrict_signals() -> None:
    """Blocks signals to processes outside the run, as from `pkill python`, if the kernel supports it."""
    with suppress(OSError):
        if _version() >= 6:
            _restrict(0, _SIGNALS, {})


def _restrict(rights: int, scopes: int, granted: dict[str, int]) -> None:
    attributes = struct.pack("3Q", rights, 0, scopes)
    ruleset = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for folder, allowed in granted.items():
        if os.path.isdir(folder):
            call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, os.open(folder, os.O_PATH)), 0)
    forgo_new_privileges()
    call("syscall", _RESTRICT_SELF, ruleset, 0)

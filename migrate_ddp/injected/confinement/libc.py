"""Calls into the C library that Python does not offer."""

from __future__ import annotations

import ctypes
import os
from typing import Any

_PR_SET_NO_NEW_PRIVS = 38
_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: Any) -> int:
    """Passes numbers as longs and strings as paths, and raises OSError on a failure."""
    converted = (
        ctypes.c_long(it) if isinstance(it, int) else os.fsencode(it) if isinstance(it, str) else it
        for it in arguments
    )
    result: int = getattr(_libc, function)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def forgo_new_privileges() -> None:
    """Sets `no_new_privs`, which Landlock and seccomp require of an unprivileged process."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)

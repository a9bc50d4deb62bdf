"""`python readonly.py WRITABLE FOLDER... -- COMMAND...` runs a command that cannot change the folders.

The kernel enforces it, through a mount namespace that only the command sees, so it also holds for native
code and for other programs. It needs Linux 5.12, and user namespaces unless run as root.
"""

from __future__ import annotations

import ctypes
import os
import sys

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _RECEIVE_ONLY = 0x1000, 0x4000, 0x80000
_MOUNT_SETATTR, _AT_CURRENT_FOLDER, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _own_mounts() -> None:
    if _libc.unshare(_NEW_MOUNTS):
        user, group = os.getuid(), os.getgid()
        _check(_libc.unshare(_NEW_MOUNTS | _NEW_USER))
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{user} {user} 1"),
            ("gid_map", f"{group} {group} 1"),
        ):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE | _RECEIVE_ONLY), None))


def _remount(path: bytes, read_only: bool) -> None:
    _check(_libc.mount(path, path, None, ctypes.c_ulong(_BIND | _RECURSIVE), None))
    change = (ctypes.c_uint64 * 4)(*((_READ_ONLY, 0) if read_only else (0, _READ_ONLY)))
    arguments = _AT_CURRENT_FOLDER, path, _AT_RECURSIVE if read_only else 0, change
    _check(_libc.syscall(_MOUNT_SETATTR, *arguments, ctypes.c_size_t(ctypes.sizeof(change))))


if __name__ == "__main__":
    end = sys.argv.index("--")
    writable, *folders = map(os.fsencode, sys.argv[1:end])
    _own_mounts()
    for folder in folders:
        _remount(folder, read_only=True)
    _remount(writable, read_only=False)
    os.chdir(os.getcwd())
    os.execv(sys.argv[end + 1], sys.argv[end + 1 :])

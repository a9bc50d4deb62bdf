"""Allows or refuses the system calls that Landlock cannot judge.

Landlock does not cover a file's mode, owner and times. It cannot tell a run's shared memory from the user's
files in /dev/shm, nor one host from another.
"""

from __future__ import annotations

import ctypes
import errno
import os
import re
import shutil
import socket
import struct
from contextlib import suppress
from typing import Sequence

from .seccomp import SystemCall

SHARED_MEMORY = "/dev/shm"
_CURRENT_FOLDER, _DO_NOT_FOLLOW = -100, 0x100
_LISTENING = "0A"

# For each file that a call changes: the positions of its (dir)fd argument and of its path argument.
_FILES: dict[str, Sequence[tuple[int | None, int | None]]] = {
    name: files
    for names, files in (
        ("open creat truncate unlink rmdir mkdir chmod chown lchown utime utimes", [(None, 0)]),
        ("setxattr lsetxattr removexattr lremovexattr", [(None, 0)]),
        ("openat unlinkat mkdirat fchmodat fchmodat2 fchownat futimesat utimensat", [(0, 1)]),
        ("setxattrat removexattrat", [(0, 1)]),
        ("fchmod fchown fsetxattr fremovexattr", [(0, None)]),
        ("rename link", [(None, 0), (None, 1)]),
        ("renameat renameat2 linkat", [(0, 1), (2, 3)]),
        ("symlink", [(None, 1)]),
        ("symlinkat", [(1, 2)]),
    )
    for name in names.split()
}
_ON_THE_LINK_ITSELF = re.compile("unlink|rmdir|mkdir|rename|symlink|l")
_FLAGS = {"fchmodat2": 3, "fchownat": 4, "utimensat": 3, "setxattrat": 2, "removexattrat": 2}


def is_within(path: str, *folders: str) -> bool:
    return any((path + "/").startswith(folder.rstrip("/") + "/") for folder in folders)


class Policy:
    def __init__(self, own: Sequence[str], network: bool) -> None:
        self.calls = [*_FILES, *(() if network else ("socket", "listen", "connect"))]
        self._own = own
        self._shared_memory: set[str] = set()
        self._listeners: set[str] = set()

    def refusal(self, call: SystemCall) -> int:
        """Returns the errno with which the call must fail, or 0 to allow it."""
        first, second = call.arguments[:2]
        if call.name == "socket":  # refused here, since a datagram can be sent without `connect`
            is_local = first in (socket.AF_UNIX, socket.AF_NETLINK)
            return 0 if is_local or second & 0xF == socket.SOCK_STREAM else errno.ENETUNREACH
        if call.name == "listen":
            self._listeners.add(os.readlink(f"/proc/{call.thread}/fd/{first}"))
            return 0
        if call.name == "connect":
            return self._connection(call, call.read(second, call.arguments[2] & 0xFF))
        paths = [_path(call, *where) for where in _FILES[call.name]]
        if call.name.startswith("mkdir") and os.path.lexists(paths[0]):
            return errno.EEXIST
        return 0 if all(map(self._may_change, paths)) else errno.EACCES

    def clean_up(self) -> None:
        """Removes what the run left in /dev/shm."""
        for path in list(self._shared_memory):
            with suppress(OSError):
                (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)

    def _may_change(self, path: str) -> bool:
        if is_within(os.path.dirname(path), SHARED_MEMORY) and not is_within(path, *self._own):
            entry = "/".join(path.split("/")[:4])
            if not os.path.lexists(entry):
                self._shared_memory.add(entry)
            return entry in self._shared_memory
        # Landlock keeps new files from being made.
        return is_within(path, *self._own, "/dev", "/proc") or not os.path.lexists(path)

    def _connection(self, call: SystemCall, address: bytes) -> int:
        """Allows connections only to the run's own listeners. A rank that is too early tries again."""
        (family,) = struct.unpack_from("H", address)
        if family == socket.AF_UNIX and address[2]:
            path = _resolved(call, _CURRENT_FOLDER, address[2:], follow=True)
            return 0 if is_within(path, *self._own) else errno.ECONNREFUSED
        if family not in (socket.AF_INET, socket.AF_INET6):
            return 0
        host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
        try:
            with socket.socket(family) as trial:
                trial.bind((host, 0))
        except OSError:
            return errno.ENETUNREACH
        listeners = _listeners_on(int.from_bytes(address[2:4], "big"))
        return 0 if listeners and listeners <= self._listeners else errno.ECONNREFUSED


def _listeners_on(port: int) -> set[str]:
    found = set()
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as file:
            rows = (row for row in map(str.split, file) if row[3] == _LISTENING)
            found |= {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{port:04X}")}
    return found


def _path(call: SystemCall, descriptor: int | None, path: int | None) -> str:
    address = 0 if path is None else call.arguments[path]
    flags = call.arguments[_FLAGS[call.name]] if call.name in _FLAGS else 0
    return _resolved(
        call,
        _CURRENT_FOLDER if descriptor is None else ctypes.c_int(call.arguments[descriptor]).value,
        call.read(address, 4096) if address else b"",
        follow=not (_ON_THE_LINK_ITSELF.match(call.name) or flags & _DO_NOT_FOLLOW),
    )


def _resolved(call: SystemCall, descriptor: int, text: bytes, follow: bool) -> str:
    """Resolves a path argument as the calling thread would."""
    process, name = f"/proc/{call.thread}", os.fsdecode(text.partition(b"\0")[0])
    start = f"{process}/cwd" if descriptor == _CURRENT_FOLDER else f"{process}/fd/{descriptor}"
    name = re.sub("^/proc/(self|thread-self)(?=/)|^/dev(?=/fd/)", process, name)
    folder, last = os.path.split(os.path.join(start, name).rstrip("/"))
    if follow or not name:
        return os.path.realpath(os.path.join(folder, last))
    return os.path.normpath(os.path.join(os.path.realpath(folder), last))

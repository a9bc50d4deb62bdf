"""A seccomp filter that suspends chosen system calls until the parent process allows or refuses each."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from contextlib import suppress
from typing import Callable, Collection, NamedTuple

from .libc import call, forgo_new_privileges

# Each name has its number on x86-64, and on ARM64 if it exists there.
_NUMBERS = """
    open 2; creat 85; openat 257 56; truncate 76 45; unlink 87; rmdir 84; unlinkat 263 35; rename 82;
    renameat 264 38; renameat2 316 276; mkdir 83; mkdirat 258 34; link 86; linkat 265 37; symlink 88;
    symlinkat 266 36; chmod 90; fchmod 91 52; fchmodat 268 53; fchmodat2 452 452; chown 92; fchown 93 55;
    lchown 94; fchownat 260 54; utime 132; utimes 235; futimesat 261; utimensat 280 88; setxattr 188 5;
    lsetxattr 189 6; fsetxattr 190 7; setxattrat 463 463; removexattr 197 14; lremovexattr 198 15;
    fremovexattr 199 16; removexattrat 466 466; socket 41 198; listen 50 201; connect 42 203;
    io_uring_setup 425 425; seccomp 317 277
"""
_MACHINES = {"x86_64": (1, 0xC000003E), "aarch64": (2, 0xC00000B7)}
_OPEN_FLAGS = {"open": 1, "openat": 2}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _HOLD, _UNKNOWN = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_SET_FILTER, _NEW_LISTENER = 1, 8
_RECEIVE, _ANSWER, _CONTINUE = 0xC0502100, 0xC0182101, 1


class SystemCall(NamedTuple):
    name: str
    thread: int
    arguments: tuple[int, ...]

    def read(self, address: int, size: int) -> bytes:
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)


def _numbers() -> dict[str, int]:
    if os.uname().machine not in _MACHINES:
        raise OSError(errno.ENOSYS, f"the system calls of {os.uname().machine} are not known")
    column = _MACHINES[os.uname().machine][0]
    return {row[0]: int(row[column]) for row in map(str.split, _NUMBERS.split(";")) if len(row) > column}


def install_filter(names: Collection[str]) -> int:
    """Suspends the calls `names` in this process and its children, except an `open` for reading.

    Returns the file descriptor that `serve` needs.
    """
    numbers, architecture = _numbers(), _MACHINES[os.uname().machine][1]
    allow, held, unknown = ((_RETURN, 0, 0, it) for it in (_ALLOW, _HOLD, _UNKNOWN))
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), unknown, (_LOAD, 0, 0, 0)]
    program += [(_IF_EQUAL, 0, 1, numbers["io_uring_setup"]), unknown]  # io_uring bypasses seccomp
    for name in numbers.keys() & names:
        branch = [held]
        if name in _OPEN_FLAGS:
            branch = [(_LOAD, 0, 0, 16 + 8 * _OPEN_FLAGS[name]), (_IF_ANY_BIT, 0, 1, _WRITING), held, allow]
        program += [(_IF_EQUAL, 0, len(branch), numbers[name]), *branch]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    forgo_new_privileges()
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return call("syscall", numbers["seccomp"], _SET_FILTER, _NEW_LISTENER, header)


def serve(listener: int, refusal: Callable[[SystemCall], int]) -> None:
    """Answers each suspended call: it continues if `refusal` returns 0, and else fails with that errno."""
    names = {number: name for name, number in _numbers().items()}
    while True:
        with suppress(FileNotFoundError, InterruptedError):  # the caller has gone, or got a signal
            request = ctypes.create_string_buffer(80)
            call("ioctl", listener, _RECEIVE, request)
            key, thread, number, *arguments = struct.unpack("QI4xi12x6q", request.raw)
            try:
                error = refusal(SystemCall(names[number], thread, tuple(arguments)))
            except Exception:  # a call that gets no answer would wait for ever
                error = errno.EACCES
            call("ioctl", listener, _ANSWER, struct.pack("QqiI", key, 0, -error, 0 if error else _CONTINUE))

"""`python restricted.py LIMIT... -- COMMAND...` runs a command with fewer privileges or kernel features.

`user` drops root's privileges. `container` refuses the calls that Docker's default profile refuses, and
`old-kernel` those of Landlock.
"""

import ctypes
import errno
import os
import shlex
import struct
import sys

UNSHARE, MOUNT = {"x86_64": (272, 165), "aarch64": (97, 40)}.get(os.uname().machine, (0, 0))
REFUSED = {"container": {UNSHARE: errno.EPERM, MOUNT: errno.EPERM}, "old-kernel": {444: errno.ENOSYS}}


def command(*limits):
    return [sys.executable, "-I", "-S", __file__, *limits, "--"]


def options(*limits):
    return ["--launcher", shlex.join(command(*limits))] if limits else []


def become_ordinary(libc):
    """User 1000 of a new namespace still reads root's interpreter, and loses every capability at exec."""
    assert libc.unshare(0x10000000) == 0
    for name, text in (("setgroups", "deny"), ("uid_map", "1000 0 1"), ("gid_map", "1000 0 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def refuse(libc, errors):
    program = [(0x20, 0, 0, 0)]
    for number, error in errors.items():
        program += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | error)]
    program.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0


if __name__ == "__main__":
    end, libc = sys.argv.index("--"), ctypes.CDLL(None)
    for limit in sys.argv[1:end]:
        if limit in REFUSED:
            refuse(libc, REFUSED[limit])
        elif os.getuid() == 0:
            become_ordinary(libc)
    os.execvp(sys.argv[end + 1], sys.argv[end + 1 :])

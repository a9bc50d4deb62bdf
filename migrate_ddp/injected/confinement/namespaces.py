"""Moves this process into its own mount and network namespaces.

Every mount becomes read-only, which is the protection. Overlays then make folders writable again, with an
upper layer that is thrown away. Where an overlay cannot be mounted, a write fails.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import socket
import stat
import struct
import tempfile
from contextlib import suppress
from typing import Iterator, Mapping, NamedTuple, Sequence

from .libc import call
from .policy import SHARED_MEMORY, is_within

_NEW_MOUNTS, _NEW_IPC, _NEW_USER, _NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x40000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 0x20, 0x1000, 0x4000, 0x40000
# An unprivileged remount must keep these flags.
_LOCKED_FLAGS = {"nosuid": 2, "nodev": 4, "noexec": 8}
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1
# These hold no files of the user's, and may hold thousands of mounts.
_NOT_OVERLAID = ("/proc", "/sys", "/dev", "/snap", "/var/lib")


class _Mount(NamedTuple):
    options: list[str]
    kind: str


def enter(own: str, layer: str, places: Sequence[str], network: bool) -> list[str]:
    """Leaves only `own` writable. What is written to /some/path elsewhere lands in `layer`/some/path.

    `places` are where the run is likely to read and write. Returns those whose writes reach `layer`.
    """
    owners = {place: os.stat(place) for place in places if os.path.isdir(place + "/.")}  # also automounts
    ids = os.getuid(), os.getgid()
    as_user = _unshare(_NEW_MOUNTS | _NEW_IPC | (0 if network else _NEW_NETWORK))
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    mounts = _mounts()
    call("mount", own, own, None, _BIND, None)
    writable = _handle(own)
    _make_read_only(mounts)

    on_disk = _Layer(os.path.join(writable, os.path.relpath(layer, own)), list(owners), as_user)
    memory = tempfile.mkdtemp(dir=os.path.dirname(on_disk.folder))
    call("mount", "tmpfs", memory, "tmpfs", 0, None)
    in_memory = _Layer(os.path.join(_handle(memory), "layer"), list(owners), as_user)
    covered = []
    for folder in list(_unmounted_trees("/", mounts)):
        if on_disk.cover(folder):
            covered.append(folder)
        else:  # NFS, and a container's own overlay, cannot hold a layer
            in_memory.cover(folder)
    if os.path.isdir(SHARED_MEMORY) and not in_memory.cover(SHARED_MEMORY):
        call("mount", "tmpfs", SHARED_MEMORY, "tmpfs", 0, None)
    call("mount", writable, own, None, _BIND, None)
    os.chdir(os.getcwd())  # the working directory still points below the new mounts
    if not network:
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))
    return [
        place
        for place, status in owners.items()
        if is_within(place, *covered) and (not as_user or (status.st_uid, status.st_gid) == ids)
    ]


def _unshare(kinds: int) -> bool:
    """Enters new namespaces. Returns True if that needed a user namespace."""
    with suppress(OSError):
        call("unshare", kinds)
        return False
    user, group = os.getuid(), os.getgid()
    call("unshare", kinds | _NEW_USER)
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"{user} {user} 1"),
        ("gid_map", f"{group} {group} 1"),
    ):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    return True


def _handle(folder: str) -> str:
    """Returns a /proc path to `folder`, which later mounts cannot hide and mount options need not escape."""
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}"


def _mounts() -> dict[str, _Mount]:
    found = {}
    with open("/proc/self/mountinfo", "rb") as file:
        for fields in (os.fsdecode(line).split(" ") for line in file):
            place = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
            found[place] = _Mount(fields[5].split(","), fields[fields.index("-") + 1])
    return found


def _make_read_only(mounts: Mapping[str, _Mount]) -> None:
    for place, mount in mounts.items():
        # CUDA names its threads through /proc. Devices stay writable on a read-only mount.
        if place != "/proc" and mount.kind != "autofs" and "ro" not in mount.options:
            flags = sum(_LOCKED_FLAGS.get(option, 0) for option in mount.options)
            try:
                call("mount", None, place, None, _REMOUNT | _BIND | _READ_ONLY | flags, None)
            except OSError as error:
                # If we cannot reach a mount, or another one hides it, the run cannot write to it either.
                is_hidden = error.errno == errno.EINVAL and not os.path.ismount(place)
                if error.errno not in (errno.EACCES, errno.ENOENT) and not is_hidden:
                    raise


def _unmounted_trees(folder: str, mounts: Mapping[str, _Mount]) -> Iterator[str]:
    """Yields the largest folders with no mount inside, since an overlay would hide such a mount.

    A socket that lies outside those folders is covered with /dev/null.
    """
    below = [place for place in mounts if place != folder and is_within(place, folder)]
    mount = mounts.get(folder, _Mount([], ""))
    if folder in _NOT_OVERLAID:
        return
    if mount.kind == "autofs":  # listing it would mount everything in it
        for place in (it for it in below if not any(is_within(os.path.dirname(it), top) for top in below)):
            yield from _unmounted_trees(place, mounts)
    elif not below:
        yield folder
    else:
        for name in os.listdir(folder) if os.access(folder, os.R_OK | os.X_OK) else ():
            path = os.path.join(folder, name)
            with suppress(OSError):
                mode = (
                    stat.S_IFDIR
                    if path in mounts and mounts[path].kind == "autofs"
                    else os.lstat(path).st_mode
                )
                if stat.S_ISDIR(mode):
                    yield from _unmounted_trees(path, mounts)
                elif stat.S_ISSOCK(mode):  # a daemon behind it, such as Docker's, would write for the run
                    call("mount", os.devnull, path, None, _BIND, None)


class _Layer(NamedTuple):
    folder: str
    places: Sequence[str]
    as_user: bool

    def cover(self, lower: str) -> bool:
        """Mounts an overlay on the folder `lower`. Returns False if the kernel or a file system refuses."""
        try:
            # An unprivileged overlay cannot copy up folders of other users, such as /home. So create them.
            for place in (lower, *(it for it in self.places if is_within(it, lower))):
                os.makedirs(self.folder + place, exist_ok=True)
            os.chmod(self.folder + lower, os.stat(lower).st_mode | stat.S_IRWXU)
            folders = lower, self.folder + lower, tempfile.mkdtemp(dir=os.path.dirname(self.folder))
            handles = [os.open(it, os.O_PATH) for it in folders]
        except OSError:
            return False
        options = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(
            *handles
        )
        try:
            call("mount", "overlay", lower, "overlay", 0, options + ",userxattr" * self.as_user)
        except OSError:
            return False
        finally:
            for handle in handles:
                os.close(handle)
        return True

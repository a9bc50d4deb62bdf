"""Changes as a patch in git's format. Bytes throughout, so that encodings and line ends survive."""

import difflib
import io
import os
import re
from collections.abc import Iterator, Mapping

_NEEDS_QUOTES = re.compile(rb'[\x00-\x1f\x7f"\\]')


def unified(files: Mapping[str, bytes], changes: Mapping[str, bytes], prefix: str = "") -> bytes:
    """The patch that turns `files` into `changes`, with `prefix` in front of every path."""
    return b"".join(
        line
        for path, content in sorted(changes.items())
        if content != files.get(path)
        for line in _file_patch(os.fsencode(prefix + path), files.get(path), content)
    )


def _file_patch(path: bytes, old: bytes | None, new: bytes) -> Iterator[bytes]:
    old_name, new_name = _quoted(b"a/" + path), _quoted(b"b/" + path)
    yield b"diff --git %s %s\n" % (old_name, new_name)
    if b" " in path:  # the tab tells patch(1) where the name ends
        old_name, new_name = old_name + b"\t", new_name + b"\t"
    if old is None:
        old_name = b"/dev/null"
        yield b"new file mode 100644\n"
    # Unlike splitlines(), readlines() agrees with git that only a line feed ends a line.
    old_lines, new_lines = io.BytesIO(old or b"").readlines(), io.BytesIO(new).readlines()
    for line in difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines, old_name, new_name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _quoted(name: bytes) -> bytes:
    escaped = _NEEDS_QUOTES.sub(lambda match: b"\\%03o" % ord(match[0]), name)
    return name if escaped == name else b'"%s"' % escaped

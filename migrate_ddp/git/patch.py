"""Changes as a patch in git's format. Bytes throughout, so that encodings and line ends survive."""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import Match, SequenceMatcher
from typing import AnyStr

_NEEDS_QUOTES = re.compile(rb'[\x00-\x1f\x7f"\\]')
_CONTEXT = 3
_MOST_COMPARISONS = 250_000

Opcode = tuple[str, int, int, int, int]


class _LineMatcher(SequenceMatcher[AnyStr]):
    """Also matches the blank and other frequent lines between two edits, which difflib skips for speed."""

    a: Sequence[AnyStr]
    b: Sequence[AnyStr]

    def get_matching_blocks(self) -> list[Match]:
        blocks, i, j = [], 0, 0
        for block in super().get_matching_blocks():
            if 0 < (block.a - i) * (block.b - j) <= _MOST_COMPARISONS:
                gap = SequenceMatcher(None, self.a[i : block.a], self.b[j : block.b], autojunk=False)
                blocks += [Match(i + a, j + b, size) for a, b, size in gap.get_matching_blocks() if size]
            blocks.append(block)
            i, j = block.a + block.size, block.b + block.size
        return blocks


def hunks(old: Sequence[AnyStr], new: Sequence[AnyStr]) -> Iterator[Sequence[Opcode]]:
    """Yields difflib's opcodes for each hunk of the diff."""
    yield from _LineMatcher(None, old, new).get_grouped_opcodes(_CONTEXT)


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
    if old_lines != new_lines:
        yield b"--- %s\n+++ %s\n" % (old_name, new_name)
    for hunk in hunks(old_lines, new_lines):
        yield b"@@ -%s +%s @@\n" % (_range(hunk[0][1], hunk[-1][2]), _range(hunk[0][3], hunk[-1][4]))
        for tag, old_start, old_end, new_start, new_end in hunk:
            lines = [(b" " if tag == "equal" else b"-") + line for line in old_lines[old_start:old_end]]
            lines += [b"+" + line for line in new_lines[new_start:new_end] if tag != "equal"]
            yield from (
                it if it.endswith(b"\n") else it + b"\n\\ No newline at end of file\n" for it in lines
            )


def _range(start: int, end: int) -> bytes:
    return b"%d,%d" % (start + (end > start), end - start)


def _quoted(name: bytes) -> bytes:
    escaped = _NEEDS_QUOTES.sub(lambda match: b"\\%03o" % ord(match[0]), name)
    return name if escaped == name else b'"%s"' % escaped

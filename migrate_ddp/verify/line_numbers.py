"""Which lines two versions of a file share."""

from collections.abc import Sequence
from difflib import SequenceMatcher


def shared_lines(old: Sequence[bytes], new: Sequence[bytes]) -> dict[int, int]:
    """For the index of each line that `old` keeps, its index in `new`."""
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return {first + offset: start + offset for first, start, size in blocks for offset in range(size)}

"""Pauses Python's garbage collector during the analysis.

Syntax trees are millions of long-lived objects, and scanning them again and again adds about half to the
CPU time.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_LIMIT_BYTES = 10_000_000
"""How much source code is analysed between two collections. Its syntax trees take about 350 MB."""

_uncollected = 0


@contextmanager
def postponed(source_bytes: int) -> Iterator[None]:
    """Disables the collector in the block, and hides the block's objects from later collections.

    They are freed once `_LIMIT_BYTES` of source have been analysed. Most commands end before that.
    """
    global _uncollected
    if _uncollected and _uncollected + source_bytes > _LIMIT_BYTES:
        gc.unfreeze()
        gc.collect()
        _uncollected = 0
    _uncollected += source_bytes
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()

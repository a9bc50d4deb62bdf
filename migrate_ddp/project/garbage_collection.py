"""Keeps Python's garbage collector away from syntax trees, which it takes as long to free as to parse."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_LIMIT_BYTES = 10_000_000
"""Of source code. Its trees take about 350 MB."""

_uncollected = 0


@contextmanager
def postponed(source_bytes: int) -> Iterator[None]:
    """Nothing is collected in the block, and what it leaves only once enough has piled up.

    Most commands end before that.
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

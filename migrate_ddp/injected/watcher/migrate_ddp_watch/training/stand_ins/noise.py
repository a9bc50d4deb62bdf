"""Random bytes that depend on a name alone."""

from __future__ import annotations

import importlib
import zlib
from typing import Any


def seed_of(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))


def pixels(name: str, *shape: int) -> Any:
    """A NumPy array of uint8. Whoever asks has loaded NumPy already."""
    generator = importlib.import_module("numpy.random").RandomState(seed_of(name))
    return generator.randint(0, 256, shape, dtype="uint8")

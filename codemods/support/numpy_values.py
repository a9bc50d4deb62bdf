"""For checkpoints with NumPy values in them."""

from __future__ import annotations

from typing import Any


def numpy_types(numpy: Any) -> list[Any]:
    """What torch.load needs for NumPy's numbers and arrays, whether NumPy 1 or 2 saved them."""
    builders = numpy.float64().__reduce__()[0], numpy.zeros(0).__reduce__()[0]
    named = [(it, f"numpy.{core}.multiarray.{it.__name__}") for it in builders for core in ("core", "_core")]
    return [*named, numpy.ndarray, numpy.dtype, *(type(numpy.dtype(code)) for code in "?bhilqBHILQefdFDSU")]

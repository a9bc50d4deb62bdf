"""Compares tensors through their sketches, which are short random projections that keep distances."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Sketch = dict[str, Any] | None
"""A tensor's "shape", its dtype's "eps", and the projected "values". None stands for `grad is None`."""
Sketches = Mapping[str, Sketch]

NOISE_FACTOR = 4
_ROUNDING_UNITS = 16


def rounding(eps: float) -> float:
    """The largest relative difference that counts as rounding error, for a dtype with this `eps`."""
    return min(_ROUNDING_UNITS * eps, 0.02)


def values_of(sketch: Sketch, like: Sketch = None) -> list[float]:
    """The projected values. A missing sketch counts as zeros, as many as `like` has."""
    return list(sketch["values"]) if sketch else [0.0] * len(like["values"]) if like else []


def is_finite(sketch: Sketch) -> bool:
    return all(map(math.isfinite, values_of(sketch)))


def length(sketch: Sketch) -> float:
    """The L2 norm, or 0 if a value is not finite."""
    return math.hypot(*values_of(sketch)) if is_finite(sketch) else 0.0


def distance(first: Sketch, second: Sketch) -> float:
    """The L2 distance. It is infinite if the shapes differ, or only one of the two is finite."""
    if first and second and first["shape"] != second["shape"]:
        return math.inf
    if not (is_finite(first) and is_finite(second)):
        return 0.0 if is_finite(first) == is_finite(second) else math.inf
    return math.dist(values_of(first, second), values_of(second, first))


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


def overall(original: Sketches, other: Sketches) -> float:
    """The relative error of `other`, over all tensors that both sets have."""
    names = [name for name in original if name in other]
    error = math.hypot(*(distance(original[name], other[name]) for name in names))
    return ratio(error, math.hypot(*(length(original[name]) for name in names)))


def combined(sketches: Sequence[Sketch], factor: float) -> Sketch:
    """The sketch of the tensors' sum, times `factor`."""
    if (like := next(filter(None, sketches), None)) is None:
        return None
    columns = zip(*(values_of(sketch, like) for sketch in sketches), strict=False)
    return like | {"values": [sum(column) * factor for column in columns]}


def renaming(original: Sketches, other: Sketches) -> dict[str, str]:
    """Maps names that only `other` has to names that only `original` has, by order and shape.

    Names change when a model is put inside another module.
    """
    unmatched = [name for name in other if name not in original]
    names = {}
    for name in (name for name in original if name not in other):
        twins = (
            it for it in unmatched if (other[it] or {}).get("shape") == (original[name] or {}).get("shape")
        )
        if twin := next(twins, None):
            unmatched.remove(twin)
            names[twin] = name
    return names


@dataclass(frozen=True)
class Tolerance:
    """How far tensors of one kind (gradients, say) may differ from the original's at one step."""

    relative: float
    """Shared by all tensors, since the measured noise of a single one may be small by chance."""
    own: Mapping[str, float]
    """An absolute tolerance for each tensor, added to the relative one."""

    @classmethod
    def measured(cls, original: Sketches, repeats: Iterable[Sketches], floor: float) -> "Tolerance":
        """Derives the tolerance from the noise between repeated runs of the original."""
        relative, own = 0.0, dict.fromkeys(original, 0.0)
        for repeat in repeats:
            relative = max(relative, overall(original, repeat))
            for name in original.keys() & repeat.keys():
                own[name] = max(own[name], NOISE_FACTOR * distance(original[name], repeat[name]))
        return cls(floor + NOISE_FACTOR * relative, own)

    def allows(self, name: str, sketch: Sketch) -> float:
        """The largest allowed distance from the original's tensor `name`."""
        if sketch and not sketch["eps"]:
            return self.own.get(name, 0.0)
        floor = rounding(sketch["eps"]) / 4 if sketch else 0.0
        return (self.relative + floor) * length(sketch) + self.own.get(name, 0.0)

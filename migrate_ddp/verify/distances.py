"""Distances between the sketches of tensors, and how large they may be."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Sketch = dict[str, Any] | None
"""The shape, precision and random projection of a tensor. None stands for a gradient that is not there."""
Sketches = Mapping[str, Sketch]

NOISE_FACTOR = 4
_ROUNDING_UNITS = 16


def rounding(eps: float) -> float:
    """The relative difference that needs no explanation at this precision."""
    return min(_ROUNDING_UNITS * eps, 0.02)


def values_of(sketch: Sketch, like: Sketch = None) -> list[float]:
    return list(sketch["values"]) if sketch else [0.0] * len(like["values"]) if like else []


def is_finite(sketch: Sketch) -> bool:
    return all(map(math.isfinite, values_of(sketch)))


def length(sketch: Sketch) -> float:
    return math.hypot(*values_of(sketch)) if is_finite(sketch) else 0.0


def distance(first: Sketch, second: Sketch) -> float:
    if first and second and first["shape"] != second["shape"]:
        return math.inf
    if not (is_finite(first) and is_finite(second)):
        return 0.0 if is_finite(first) == is_finite(second) else math.inf
    return math.dist(values_of(first, second), values_of(second, first))


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


def overall(original: Sketches, other: Sketches) -> float:
    """The distance between two sets of tensors, over the length of the first."""
    names = [name for name in original if name in other]
    apart = math.hypot(*(distance(original[name], other[name]) for name in names))
    return ratio(apart, math.hypot(*(length(original[name]) for name in names)))


def combined(sketches: Sequence[Sketch], factor: float) -> Sketch:
    """The sketch of the tensors' sum, times `factor`."""
    if (like := next(filter(None, sketches), None)) is None:
        return None
    columns = zip(*(values_of(sketch, like) for sketch in sketches), strict=False)
    return like | {"values": [sum(column) * factor for column in columns]}


def renaming(original: Sketches, other: Sketches) -> dict[str, str]:
    """Pairs by order and shape what the two sides name differently, as in a model put inside another."""
    spare = [name for name in other if name not in original]
    names = {}
    for name in (name for name in original if name not in other):
        twins = (it for it in spare if (other[it] or {}).get("shape") == (original[name] or {}).get("shape"))
        if twin := next(twins, None):
            spare.remove(twin)
            names[twin] = name
    return names


@dataclass(frozen=True)
class Tolerance:
    """For one kind of tensor at one step."""

    relative: float
    """Holds for every tensor, since the noise of any single one may be small by luck."""
    own: Mapping[str, float]

    @classmethod
    def measured(cls, original: Sketches, repeats: Iterable[Sketches], floor: float) -> "Tolerance":
        relative, own = 0.0, dict.fromkeys(original, 0.0)
        for repeat in repeats:
            relative = max(relative, overall(original, repeat))
            for name in original.keys() & repeat.keys():
                own[name] = max(own[name], NOISE_FACTOR * distance(original[name], repeat[name]))
        return cls(floor + NOISE_FACTOR * relative, own)

    def allows(self, name: str, sketch: Sketch) -> float:
        if sketch and not sketch["eps"]:
            return self.own.get(name, 0.0)
        floor = rounding(sketch["eps"]) / 4 if sketch else 0.0
        return (self.relative + floor) * length(sketch) + self.own.get(name, 0.0)

"""The geometry of the training charts. The template draws it as SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from migrate_ddp.results import TrainingStep

WIDTH, HEIGHT = 480, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 468, 12, 204


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    step: int
    value: float


@dataclass(frozen=True)
class Chart:
    series: tuple[list[Point], list[Point]]
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]
    box: tuple[int, int, int, int] = (_LEFT, _RIGHT, _TOP, _BOTTOM)


def losses(steps: Sequence[TrainingStep]) -> Chart | None:
    """The original's loss, and the branch's."""
    columns = [it.loss_before for it in steps], [it.loss_after for it in steps]
    if not (values := [value for column in columns for value in column if value is not None]):
        return None
    ticks = _round_numbers(min(values), max(values))
    y = _scale(ticks[0], ticks[-1], _BOTTOM, _TOP)
    return _chart(steps, columns, y, {f"{tick:.5g}": y(tick) for tick in ticks})


def gradient_differences(steps: Sequence[TrainingStep]) -> Chart | None:
    """The tolerance, and the difference. The axis is logarithmic, with a row of its own for exactly 0."""
    columns = [it.tolerance for it in steps], [it.gradient_difference for it in steps]
    if all(value is None for value in columns[1]):
        return None
    powers = [math.log10(value) for column in columns for value in column if value] or [-6]
    low = math.floor(min(powers))
    stride = math.floor((max(powers) - low) / 4) + 1
    ticks = range(low, math.floor(max(powers)) + stride + 1, stride)
    power = _scale(low - stride, ticks[-1], _BOTTOM, _TOP)
    labels: dict[str, float] = {"0": _BOTTOM} | {f"1e{tick}": power(tick) for tick in ticks}
    return _chart(steps, columns, lambda value: power(math.log10(value)) if value else _BOTTOM, labels)


def _chart(
    steps: Sequence[TrainingStep],
    columns: tuple[list[float | None], list[float | None]],
    y: Callable[[float], float],
    y_ticks: dict[str, float],
) -> Chart:
    numbers = [it.step for it in steps]
    x = _scale(numbers[0] - 0.5, numbers[-1] + 0.5, _LEFT, _RIGHT)
    first, second = (
        [
            Point(x(n), y(value), n, value)
            for n, value in zip(numbers, column, strict=True)
            if value is not None
        ]
        for column in columns
    )
    whole = [tick for tick in _round_numbers(numbers[0], numbers[-1]) if tick in numbers]
    return Chart((first, second), {f"{tick:.0f}": x(tick) for tick in (numbers[0], *whole)}, y_ticks)


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)


def _round_numbers(low: float, high: float) -> list[float]:
    """Evenly spaced, from at most `low` to more than `high`."""
    rough = max(high - low, abs(high) / 100) / 5 or 1
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [number * gap for number in range(math.floor(low / gap), math.floor(high / gap) + 2)]

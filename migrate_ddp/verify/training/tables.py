"""Compares the cells of data files: tables, JSON and plain columns of numbers."""

import csv
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal

from migrate_ddp.verify.training import texts

# What a conversion or the clock changes, by the name of a column or by the look of a cell.
_UNSTEADY_LABEL = re.compile(
    r"time|date|stamp|\beta\b|elapsed|duration|speed|sec|mem|rank|world|gpu|device|worker|batch|port|pid|seed",
    re.I,
)
_UNSTEADY_CELL = re.compile(r"\d:\d\d|\d{4}-\d\d-\d\d|^/")


def first_difference(name: str, expected: str, found: str, precision: float) -> str:
    """Losses and accuracies are left to `texts.metrics`, which knows those of one rank's samples."""
    before, after = (_columns(name, text) for text in (expected, found))
    for label, cells in before.items():
        others = after.get(label, [])
        if _UNSTEADY_LABEL.search(label):
            continue
        if len(cells) != len(others):
            return f"It has {len(others)} values for {label}, and had {len(cells)}."
        scale = max((abs(it) for it in map(_number, cells) if it is not None), default=0)
        for old, new in () if texts.is_metric(label) else zip(cells, others, strict=True):
            if not _agree(old, new, precision * scale):
                return f'For {label} it has "{new[:60]}" where the original has "{old[:60]}".'
    return ""


def _number(cell: str) -> float | None:
    with suppress(ValueError):
        return float(cell) if math.isfinite(float(cell)) else None
    return None


def _agree(old: str, new: str, allowed: float) -> bool:
    first, second = _number(old), _number(new)
    if first is None or second is None:
        return old == new or bool(_UNSTEADY_CELL.search(old))
    last_place = 10.0 ** int(Decimal(old.strip()).as_tuple().exponent)
    return abs(first - second) <= (allowed + 1.01 * last_place if last_place < 1 else 0)


def _columns(name: str, text: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    with suppress(ValueError, csv.Error):  # a run that is stopped may leave half a file
        for label, cell in _cells(name, text):
            found.setdefault(label, []).append(cell)
    return found


def _cells(name: str, text: str) -> Iterator[tuple[str, str]]:
    if name.endswith((".json", ".jsonl")):
        for document in text.splitlines() if name.endswith("l") else [text]:
            yield from _numbers_in(json.loads(document), "the list")
        return
    if name.endswith((".csv", ".tsv")):
        rows = list(csv.reader(text.splitlines(), delimiter="\t" if "\t" in text else ","))
    else:
        rows = [row for row in map(str.split, text.splitlines()) if None not in map(_number, row)]
    header = rows[0] if rows and all(_number(cell) is None for cell in rows[0]) else []
    for row in rows:
        labels = (header[k] if k < len(header) else f"column {k + 1}" for k in range(len(row)))
        yield from zip(labels, row, strict=True)


def _numbers_in(value: object, label: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _numbers_in(item, key if label == "the list" else f"{label}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _numbers_in(item, label)
    elif type(value) in (int, float):
        yield label, repr(value)

"""Turns line numbers of rewritten files into those of the files that the user has open."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from codemods.results import Finding, Problem

Item = TypeVar("Item", bound=Finding | Problem)
_PLACE = re.compile(r"([^\s(`]+\.py):(\d+)")


class CheckoutLines:
    def __init__(self, root: Path, rewritten: Mapping[str, bytes]) -> None:
        self._root, self._rewritten = root, rewritten
        self._numbers = cache(self._match)

    def of(self, items: Sequence[Item]) -> tuple[Item, ...]:
        """Also corrects the places that a message names."""

        def moved(place: re.Match[str]) -> str:
            return f"{place[1]}:{self.line(place[1], int(place[2]))}"

        return tuple(
            replace(it, line=self.line(it.path, it.line), message=_PLACE.sub(moved, it.message))
            for it in items
        )

    def line(self, path: str, number: int) -> int:
        numbers = self._numbers(path)
        return numbers[number - 1] if 0 < number <= len(numbers) else number

    def _match(self, path: str) -> list[int]:
        """For each rewritten line, the line that it came from, or the one after which it was added."""
        if path not in self._rewritten or not (self._root / path).is_file():
            return []
        old, new = (
            [line.strip() for line in content.splitlines()]
            for content in ((self._root / path).read_bytes(), self._rewritten[path])
        )
        numbers: list[int] = []
        for kind, first, end, start, stop in difflib.SequenceMatcher(
            None, old, new, autojunk=False
        ).get_opcodes():
            for offset, line in enumerate(new[start:stop]):
                nearest = first + offset if kind == "equal" else _most_like(line, old, first, end)
                numbers.append(max(nearest + 1, 1))
        return numbers


def _most_like(line: bytes, old: Sequence[bytes], first: int, end: int) -> int:
    likeness = {
        index: difflib.SequenceMatcher(None, old[index], line).ratio() for index in range(first, end)[:50]
    }
    return max(likeness, key=likeness.__getitem__, default=first - 1)

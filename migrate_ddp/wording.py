"""Phrases that every form of output shares."""

from collections.abc import Sequence

from codemods.results import Finding, Note, Problem

_FIX_MARKS = {"safe": " [safe fix]", "unsafe": " [unsafe fix]", None: ""}


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def place(item: Finding | Problem) -> str:
    if isinstance(item, Finding):
        return f"{item.path}:{item.line}:{item.column}"
    return f"{item.path}:{item.line}" if item.line else item.path


def description(item: Finding | Problem) -> str:
    if isinstance(item, Finding):
        return f"{item.rule}: {item.message}{_FIX_MARKS[item.fix]}"
    return f"{'note' if isinstance(item, Note) else 'error'}: {item.message}"

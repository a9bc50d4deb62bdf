"""Keeps continuation lines aligned with their opening bracket when an edit moves it."""

import re
import tokenize
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_LAYOUT = (tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT)


@dataclass(frozen=True)
class _Continuation:
    """A line that begins inside brackets."""

    row: int
    indent: int
    bracket_row: int
    bracket_column: int
    is_aligned: bool
    """Whether it is aligned with the code after the opening bracket, and is no hanging indent."""


def realigned(before: str, after: str) -> str:
    """The edited code, with each aligned continuation line moved as far as its bracket has moved."""
    old_lines, lines = _LINE.findall(before), _LINE.findall(after)
    old = _continuations(old_lines) if len(old_lines) > 1 else []
    if not any(line.is_aligned for line in old):
        return after
    new = _continuations(lines)
    shifts: dict[int, int] = {}
    for was, now in _pairs(old, old_lines, new, lines):
        shift = shifts.get(now.bracket_row, 0)
        if was.is_aligned:
            shift += (was.indent - was.bracket_column) - (now.indent - now.bracket_column)
        margin, code = lines[now.row][: now.indent], lines[now.row][now.indent :]
        if margin.endswith(" " * -shift):
            lines[now.row] = margin[: now.indent + shift] + " " * shift + code
            shifts[now.row] = shift
    return "".join(lines)


def _pairs(
    old: list[_Continuation], old_lines: list[str], new: list[_Continuation], lines: list[str]
) -> list[tuple[_Continuation, _Continuation]]:
    if len(old) == len(new):
        return list(zip(old, new, strict=True))
    texts = [old_lines[it.row].strip() for it in old], [lines[it.row].strip() for it in new]
    runs = SequenceMatcher(None, *texts, autojunk=False).get_opcodes()
    return [pair for _, a, b, c, d in runs if b - a == d - c for pair in zip(old[a:b], new[c:d], strict=True)]


def _continuations(lines: list[str]) -> list[_Continuation]:
    found: list[_Continuation] = []
    brackets: list[tuple[int, int]] = []
    columns: dict[int, list[int]] = {}
    last_row = -1
    plain = (line.rstrip("\r\n") + "\n" for line in lines)
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(plain.__next__):
            if token.type in _LAYOUT:
                continue
            row, column = token.start[0] - 1, token.start[1]
            if brackets and row > last_row:
                bracket_row, bracket = brackets[-1]
                following = [it for it in columns[bracket_row] if it > bracket]
                is_aligned = bool(following) and (bracket <= column <= bracket + 2 or column in following)
                found.append(_Continuation(row, column, bracket_row, bracket, is_aligned))
            last_row = token.end[0] - 1
            if token.type != tokenize.COMMENT:
                columns.setdefault(row, []).append(column)
            if token.type == tokenize.OP and token.string in "([{":
                brackets.append((row, column))
            elif token.type == tokenize.OP and token.string in ")]}" and brackets:
                brackets.pop()
    return found

"""Two versions of a file as highlighted rows, side by side."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from html import escape
from importlib.util import decode_source
from itertools import zip_longest

from markupsafe import Markup
from pygments.lexer import Lexer
from pygments.lexers.python import PythonLexer
from pygments.lexers.shell import BashLexer
from pygments.token import Token, _TokenType, is_token_subtype

from codemods.options import SHELL_SUFFIXES

_CONTEXT = 3
_LONGEST_LINE = 400
_MOST_PAIRS = 400
_WORD = re.compile(r"\w+|\s+|.")
_CLASSES = {
    Token.Comment: "c",
    Token.Keyword: "k",
    Token.Operator.Word: "k",
    Token.String: "s",
    Token.Number: "n",
    Token.Name.Builtin: "n",
    Token.Name.Function: "f",
    Token.Name.Class: "f",
    Token.Name.Decorator: "f",
}

Runs = list[tuple[str, str]]
"""A line in pieces, each with its CSS class."""


@dataclass(frozen=True)
class Line:
    number: int
    html: Markup


@dataclass(frozen=True)
class Row:
    old: Line | None
    new: Line | None
    changed: bool


def lines_of(path: str, content: bytes) -> list[str]:
    try:
        text = decode_source(content) if path.endswith(".py") else content.decode("utf-8-sig")
    except (SyntaxError, ValueError):
        text = content.decode(errors="replace")
    lines = re.split(r"\r\n?|\n", text)
    return lines if lines[-1] else lines[:-1]


def excerpt(path: str, lines: Sequence[str], number: int) -> Markup:
    return _html(_lexed(path, [line.strip() for line in lines[number - 1 : number]] or [""], 0, 1)[0], set())


def hunks(path: str, old: Sequence[str], new: Sequence[str]) -> Iterator[list[Row]]:
    for group in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT):
        before = _lexed(path, old, group[0][1], group[-1][2])
        after = _lexed(path, new, group[0][3], group[-1][4])
        rows = []
        for tag, *bounds in group:
            left, right = range(*bounds[:2]), range(*bounds[2:])
            for i, j in zip(left, right, strict=True) if tag == "equal" else _paired(old, new, left, right):
                marks = _marks(old[i], new[j]) if i is not None and j is not None else (set(), set())
                rows.append(
                    Row(
                        None if i is None else Line(i + 1, _html(before[i], marks[0])),
                        None if j is None else Line(j + 1, _html(after[j], marks[1])),
                        tag != "equal",
                    )
                )
        yield rows


def _paired(
    old: Sequence[str], new: Sequence[str], left: range, right: range
) -> Iterator[tuple[int | None, int | None]]:
    """Put each edited line beside what it became, however many lines were added around it."""
    if 0 < len(left) * len(right) <= _MOST_PAIRS:
        likeness, i, j = max((_matcher(old[i], new[j]).ratio(), i, j) for i in left for j in right)
        if likeness > 0.5:
            yield from _paired(old, new, range(left.start, i), range(right.start, j))
            yield i, j
            yield from _paired(old, new, range(i + 1, left.stop), range(j + 1, right.stop))
            return
    yield from zip_longest(left, right)


def _matcher(old: str, new: str) -> SequenceMatcher[str]:
    return SequenceMatcher(None, _words(old), _words(new), autojunk=False)


def _words(line: str) -> list[str]:
    return _WORD.findall(line[:_LONGEST_LINE])


def _marks(old: str, new: str) -> tuple[set[int], set[int]]:
    """The characters that differ between two lines, unless little else is left."""
    marks: tuple[set[int], set[int]] = set(), set()
    if old != new and (matcher := _matcher(old, new)).ratio() > 0.4:
        for tag, *bounds in matcher.get_opcodes():
            for marked, line, ends in zip(marks, (old, new), (bounds[:2], bounds[2:]), strict=True):
                if tag != "equal":
                    marked.update(range(*(sum(map(len, _words(line)[:end])) for end in ends)))
    return marks


@cache
def lexer(shell: bool) -> Lexer:
    return BashLexer() if shell else PythonLexer()


def _lexed(path: str, lines: Sequence[str], start: int, end: int) -> dict[int, Runs]:
    """Only the lines that are shown: lexing whole files would take longer than migrating them."""
    shown = [line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}…" for line in lines[start:end]]
    if not path.endswith((".py", *SHELL_SUFFIXES)):
        return {number: [(line, "")] for number, line in enumerate(shown, start)}
    above = "\n".join(lines[:start])
    open_string = next((quotes for quotes in ('"""', "'''") if above.count(quotes) % 2), "")
    runs: list[Runs] = [[]]
    text = "\n".join([open_string, *shown, ""])
    for _, kind, token in lexer(not path.endswith(".py")).get_tokens_unprocessed(text):
        first, *others = token.split("\n")
        runs[-1].append((first, _class_of(kind)))
        runs += [[(other, _class_of(kind))] for other in others]
    return dict(enumerate(runs[1:], start))


@cache
def _class_of(kind: _TokenType) -> str:
    return next((name for family, name in _CLASSES.items() if is_token_subtype(kind, family)), "")


def _html(runs: Runs, marked: set[int]) -> Markup:
    pieces, position = [], 0
    for text, name in runs:
        shown = escape(text, quote=False)
        if marked:
            characters = enumerate((escape(character, quote=False) for character in text), position)
            shown = "".join(f"<mark>{it}</mark>" if place in marked else it for place, it in characters)
            position += len(text)
        pieces.append(f'<span class="{name}">{shown}</span>' if name and shown else shown)
    return Markup("".join(pieces).replace("</mark><mark>", ""))

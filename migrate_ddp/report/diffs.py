"""Two versions of a file as highlighted rows, side by side."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from html import escape
from importlib.util import decode_source
from itertools import groupby, zip_longest

from markupsafe import Markup
from pygments.lexer import Lexer
from pygments.lexers.python import PythonLexer
from pygments.lexers.shell import BashLexer
from pygments.token import Token, _TokenType, is_token_subtype

from codemods.options import SHELL_SUFFIXES
from migrate_ddp.git import patch

_LONGEST_LINE = 400
_MOST_PAIRS = 400
_WORD = re.compile(r"\w+|\s+|.")
_LONG_QUOTES = re.compile("\"{3}|'{3}")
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


def learn(path: str, lines: Sequence[str]) -> None:
    """Lex now what many diffs will show."""
    _lexed(path, lines, 0, len(lines))


def hunks(path: str, old: Sequence[str], new: Sequence[str]) -> Iterator[list[Row]]:
    for group in patch.hunks(old, new):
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
                characters = range(*(sum(map(len, _words(line)[:end])) for end in ends))
                # A dot that is kept between two new names would only break up the mark.
                if tag != "equal" or (line[characters.start : characters.stop] == "." and marked):
                    marked.update(characters)
    return marks


@cache
def _lexer(shell: bool) -> Lexer:
    return BashLexer() if shell else PythonLexer()


def _lexed(path: str, lines: Sequence[str], start: int, end: int) -> dict[int, Runs]:
    """Only the lines that are shown: lexing whole files would take longer than migrating them."""
    runs, open_string = {}, _still_open("", "\n".join(lines[:start]))
    for number, line in enumerate(lines[start:end], start):
        shown = line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}…"
        is_code = path.endswith((".py", *SHELL_SUFFIXES))
        runs[number] = _runs(not path.endswith(".py"), open_string, shown) if is_code else [(shown, "")]
        open_string = _still_open(open_string, line)
    return runs


def _still_open(quotes: str, text: str) -> str:
    """The quotes of the string that goes on after `text`."""
    for found in _LONG_QUOTES.findall(text):
        quotes = "" if found == quotes else quotes or found
    return quotes


@cache
def _runs(shell: bool, open_string: str, line: str) -> Runs:
    """Line by line, because context is shown twice and every repository gets the same helpers."""
    runs = []
    for start, kind, token in _lexer(shell).get_tokens_unprocessed(f"{open_string}{line}\n"):
        runs.append((token[max(0, len(open_string) - start) :].removesuffix("\n"), _class_of(kind)))
    return [("".join(text for text, _ in group), name) for name, group in groupby(runs, lambda run: run[1])]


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

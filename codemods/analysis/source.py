"""The files of a project as text and, for Python, as trees."""

import ast
import io
import re
import tokenize
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)

start: Callable[[Any], tuple[int, int]] = attrgetter("lineno", "col_offset")
_LINE_END = re.compile(r"\r\n?|\n")
ASYNC_ARGUMENT = re.compile(r"\basync(?=\s*=[^=])")
MASKED_ASYNC = "asyn_"
"""Stands in for the argument `async`, which no parser reads. It is as long, so positions hold."""

# Fields that hold no node worth visiting. Contexts and operators are shared between trees.
_LEAVES = {
    "ctx",
    "op",
    "ops",
    "id",
    "attr",
    "arg",
    "name",
    "asname",
    "kind",
    "type_comment",
    "level",
    "module",
}


class Source:
    """A text file. Bytes that are not UTF-8 pass through unchanged."""

    encoding = "utf-8"
    errors = "surrogateescape"

    def __init__(self, path: str, content: bytes) -> None:
        self.path = path
        self.content = content
        self.text = self.decode(content)

    def decode(self, content: bytes) -> str:
        return content.decode(self.encoding, self.errors)

    def encode(self, text: str) -> bytes:
        """The file's content with `text` in place of its text."""
        return text.encode(self.encoding, self.errors)

    @cached_property
    def line_starts(self) -> list[int]:
        """The offset of each line, and then the length of the text."""
        return [0, *(match.end() for match in _LINE_END.finditer(self.text)), len(self.text)]

    def line(self, number: int) -> str:
        return self.text[self.line_starts[number - 1] : self.line_starts[number]]

    def position(self, offset: int) -> tuple[int, int]:
        """The line and the column, both from 1, of a character."""
        line = bisect_right(self.line_starts, offset, hi=len(self.line_starts) - 1)
        return line, offset - self.line_starts[line - 1] + 1

    def line_in_file(self, line: int) -> int:
        """Where a line of the text stands in the file as it is saved."""
        return line


class Module(Source):
    """A Python file. Raises SyntaxError or ValueError if it cannot be read."""

    errors = "strict"

    def __init__(self, path: str, content: bytes) -> None:
        super().__init__(path, content)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # invalid escapes are the user's business
            try:
                self.tree = ast.parse(self.text, path)
            except SyntaxError:
                self.tree = ast.parse(ASYNC_ARGUMENT.sub(MASKED_ASYNC, self.text), path)
        self._by_type = _link(self.tree)
        vars(self.tree).update(module=self, parent=None)
        self._sorted: set[type[ast.AST]] = set()
        self.memo: dict[Any, Any] = {}
        """Facts that depend on this file alone, and so outlive edits to other files."""

    def decode(self, content: bytes) -> str:
        self.encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
        return super().decode(content)

    def nodes(self, kind: type[Node]) -> list[Node]:
        """Every node of exactly this type, in source order."""
        found: list[Any] = self._by_type[kind]
        if kind not in self._sorted and "lineno" in kind._attributes:
            found.sort(key=start)
            self._sorted.add(kind)
        return found

    @cached_property
    def names(self) -> dict[str, list[ast.Name]]:
        groups: dict[str, list[Any]] = defaultdict(list)
        nodes: list[Any] = self._by_type[ast.Name]
        for node in nodes:
            groups[node.id].append(node)
        return dict(groups)

    @cached_property
    def attributes(self) -> dict[str, list[ast.Attribute]]:
        groups: dict[str, list[Any]] = defaultdict(list)
        nodes: list[Any] = self._by_type[ast.Attribute]
        for node in nodes:
            groups[node.attr].append(node)
        return dict(groups)

    def span(self, node: Any) -> tuple[int, int]:
        """The character offsets at which a node starts and ends."""
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def _offset(self, line: int, utf8_column: int) -> int:
        return self.line_starts[line - 1] + len(
            self.line(line).encode()[:utf8_column].decode(errors="ignore")
        )


class _ChildFields(dict[type[ast.AST], list[str]]):
    def __missing__(self, kind: type[ast.AST]) -> list[str]:
        self[kind] = [field for field in kind._fields if field not in _LEAVES]
        return self[kind]


_CHILD_FIELDS = _ChildFields()


def _link(tree: ast.AST) -> dict[type[ast.AST], list[ast.AST]]:
    """Give each node its `parent` and group the nodes by type.

    This is the hottest loop of `check`, so the three commonest types take a short way.
    """
    by_type: dict[type[ast.AST], list[ast.AST]] = defaultdict(list)
    queue: list[Any] = [tree]
    visit, node_type = queue.append, ast.AST
    name, constant, attribute = ast.Name, ast.Constant, ast.Attribute
    for node in queue:
        kind = type(node)
        by_type[kind].append(node)
        if kind is name or kind is constant:
            continue
        if kind is attribute:
            value = node.value
            value.parent = node
            visit(value)
            continue
        for field in _CHILD_FIELDS[kind]:
            value = getattr(node, field)
            if type(value) is list:
                for child in value:
                    if isinstance(child, node_type):
                        child.parent = node  # type: ignore[attr-defined]
                        visit(child)
            elif isinstance(value, node_type):
                value.parent = node  # type: ignore[attr-defined]
                visit(value)
    return by_type

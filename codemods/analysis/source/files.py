"""The files of a project as text and, for Python, as trees."""

import ast
import io
import re
import tokenize
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, wraps
from itertools import accumulate
from operator import attrgetter
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)
Result = TypeVar("Result")

start: Callable[[Any], tuple[int, int]] = attrgetter("lineno", "col_offset")
ASYNC_ARGUMENT = re.compile(r"\basync(?=\s*=[^=])")
MASKED_ASYNC = "asyn_"
"""Replaces the argument `async=`, which no longer parses. It has the same length, so positions hold."""

# Fields that hold no node worth visiting. Contexts and operators are shared between trees.
_LEAVES = {"ctx", "op", "ops", "arg", "name", "asname", "type_comment", "level", "module"}
FUNCTION_TYPES = frozenset({ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda})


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
        lines = self.text.replace("\r\n", " \n").replace("\r", "\n").split("\n")
        return [0, *accumulate([len(line) + 1 for line in lines[:-1]]), len(self.text)]

    def line(self, number: int) -> str:
        return self.text[self.line_starts[number - 1] : self.line_starts[number]]

    def position(self, offset: int) -> tuple[int, int]:
        """The line and the column, both from 1, of a character."""
        line = bisect_right(self.line_starts, offset, hi=len(self.line_starts) - 1)
        return line, offset - self.line_starts[line - 1] + 1

    def line_in_file(self, line: int) -> int:
        """The line of the saved file for a line of `text`. They differ in a notebook."""
        return line


class Module(Source):
    """A Python file. Raises SyntaxError or ValueError if it cannot be read."""

    errors = "strict"

    def __init__(self, path: str, content: bytes) -> None:
        super().__init__(path, content)
        self.is_masked = False
        """Whether the file parses only with `MASKED_ASYNC`."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # invalid escapes are the user's business
            try:
                self.tree = ast.parse(self.text, path)
            except SyntaxError:
                self.tree = ast.parse(ASYNC_ARGUMENT.sub(MASKED_ASYNC, self.text), path)
                self.is_masked = True
        self._by_type, self.names, self.attributes = _link(self)
        self._sorted: set[type[ast.AST]] = set()
        self.memo: dict[Any, Any] = {}
        """Cached results that depend on this file alone. They are kept while other files are edited."""

    def decode(self, content: bytes) -> str:
        self.encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
        return super().decode(content)

    def nodes(self, kind: type[Node]) -> list[Node]:
        """Every node of exactly this type, in source order."""
        found: list[Any] = self._by_type[kind]
        if kind not in self._sorted:
            if "lineno" in kind._attributes:
                found.sort(key=start)
            self._sorted.add(kind)
        return found

    def unordered(self, kind: type[Node]) -> list[Node]:
        """As `nodes`, but unsorted, which is faster for a caller that keeps only a few."""
        found: list[Any] = self._by_type[kind]
        return found.copy()

    @property
    def imports(self) -> list[ast.Import | ast.ImportFrom]:
        return [*self.nodes(ast.Import), *self.nodes(ast.ImportFrom)]

    @property
    def star_imports(self) -> list[ast.ImportFrom]:
        return [statement for statement in self.nodes(ast.ImportFrom) if statement.names[0].name == "*"]

    @cached_property
    def identifiers(self) -> set[str]:
        """Every variable, attribute and imported name in the file."""
        imported = [alias.name.rpartition(".")[2] for alias in self.nodes(ast.alias)]
        return {*self.names, *self.attributes, *imported}

    @cached_property
    def renamed(self) -> dict[str, list[str]]:
        """For `import a as b` and `from m import a as b`, the `b`s of each `a`."""
        found: dict[str, list[str]] = {}
        for name, spelling in dict.fromkeys((alias.name, alias.asname) for alias in self.nodes(ast.alias)):
            if spelling and spelling != name:
                found.setdefault(name, []).append(spelling)
        return found

    def reads(self, name: str) -> list[ast.Name | ast.Attribute]:
        """The reads of a name as a variable, under any import alias, and as an attribute."""
        spellings = (name, *self.renamed.get(name, ()))
        variables = (node for spelling in spellings for node in self.names.get(spelling, ()))
        found: list[ast.Name | ast.Attribute] = [*variables, *self.attributes.get(name, ())]
        return [node for node in found if type(node.ctx) is ast.Load]

    def calls(self, *names: str) -> list[ast.Call]:
        """The calls of functions and methods by these names, as they were before any `import ... as`."""
        found: list[ast.Call] = []
        for name in filter(self.identifiers.__contains__, names):
            reads: list[Any] = self.reads(name)
            if name in self.names and any(name in spellings for spellings in self.renamed.values()):
                reads = [node for node in reads if getattr(node, "id", "") != name]
            calls = (
                call for node in reads if isinstance(call := node.parent, ast.Call) and call.func is node
            )
            found += sorted(calls, key=_outermost_first)
        return found

    def keywords(self, *names: str | None) -> list[ast.keyword]:
        """The arguments that are passed under these names; None stands for `**options`."""
        return sorted((word for word in self.unordered(ast.keyword) if word.arg in names), key=start)

    def strings(self, *texts: str) -> list[ast.Constant]:
        """The places where one of these strings is written."""
        return sorted((node for node in self.unordered(ast.Constant) if node.value in texts), key=start)

    def span(self, node: Any) -> tuple[int, int]:
        """The character offsets at which a node starts and ends."""
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def _offset(self, line: int, utf8_column: int) -> int:
        before = self.line(line).encode()[:utf8_column]
        return self.line_starts[line - 1] + len(before.decode(errors="ignore"))


def _outermost_first(node: Any) -> tuple[int, int, int, int]:
    return node.lineno, node.col_offset, -node.end_lineno, -node.end_col_offset


def per_file(compute: Callable[[Module], Result]) -> Callable[[Module], Result]:
    """Caches a function of one file. The result is kept while other files are edited."""

    @wraps(compute)
    def remembered(module: Module) -> Result:
        if compute not in module.memo:
            module.memo[compute] = compute(module)
        result: Result = module.memo[compute]
        return result

    return remembered


class _ChildFields(dict[type[ast.AST], list[str]]):
    def __missing__(self, kind: type[ast.AST]) -> list[str]:
        self[kind] = [field for field in kind._fields if field not in _LEAVES]
        return self[kind]


_CHILD_FIELDS = _ChildFields()


def _link(
    module: Module,
) -> tuple[dict[type[ast.AST], list[ast.AST]], dict[str, list[ast.Name]], dict[str, list[ast.Attribute]]]:
    """Group the nodes by type, and variables and attributes by name.

    Each node gets its `parent` and its `owner`: the function around it, or else the tree. An owner knows
    its `file`. This is the hottest loop of `check`, so the commonest types take a short way.
    """
    by_type: dict[type[ast.AST], list[ast.AST]] = defaultdict(list)
    names: dict[str, list[ast.Name]] = defaultdict(list)
    attributes: dict[str, list[ast.Attribute]] = defaultdict(list)
    vars(module.tree).update(parent=None, owner=module.tree, file=module)
    queue: list[Any] = [module.tree]
    name, constant, attribute, call = ast.Name, ast.Constant, ast.Attribute, ast.Call
    node_type = ast.AST
    child: Any
    for node in queue:
        kind = type(node)
        by_type[kind].append(node)
        if kind is name:
            names[node.id].append(node)
        elif kind is attribute:
            attributes[node.attr].append(node)
            child = node.value
            child.parent, child.owner = node, node.owner
            queue.append(child)
        elif kind is call:
            owner = node.owner
            for child in (node.func, *node.args, *node.keywords):
                child.parent, child.owner = node, owner
                queue.append(child)
        elif kind is not constant:
            owner = node.owner
            if kind in FUNCTION_TYPES:
                owner, node.file = node, module
            for field in _CHILD_FIELDS[kind]:
                value = getattr(node, field)
                if type(value) is list:
                    for child in value:
                        if isinstance(child, node_type):
                            child.parent, child.owner = node, owner  # type: ignore[attr-defined]
                            queue.append(child)
                elif isinstance(value, node_type):
                    value.parent, value.owner = node, owner  # type: ignore[attr-defined]
                    queue.append(value)
    return by_type, dict(names), dict(attributes)

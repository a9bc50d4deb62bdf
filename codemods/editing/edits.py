"""Edits as rules describe them. Nothing here needs LibCST, so `check` never loads it."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from codemods.analysis.source.files import Source
from codemods.analysis.source.syntax import module_of


@dataclass(frozen=True)
class Support:
    """A name from the support file. The editor adds the import and the definition."""

    name: str


@dataclass(frozen=True)
class Imported:
    """A top-level module such as `torch`. The editor imports it if the file does not."""

    name: str


Part = str | ast.expr | Support | Imported
"""A piece of new code. The edited node, or an expression inside it, keeps its formatting and edits."""
Code = tuple[Part, ...]


@dataclass(frozen=True)
class Replace:
    """Replace an expression, or a whole statement. With no code, remove the statement."""

    node: ast.expr | ast.stmt
    code: Code


@dataclass(frozen=True)
class Insert:
    """Add statements next to a statement. Indent their blocks by four spaces; the file's style is applied."""

    node: ast.stmt
    code: Code
    after: bool = False


@dataclass(frozen=True)
class AddArgument:
    """Add `value` or `name=value` to a call: at `position`, or last."""

    node: ast.Call
    code: Code
    position: int | None = None


@dataclass(frozen=True)
class RemoveArgument:
    node: ast.Call
    argument: ast.expr | ast.keyword


@dataclass(frozen=True)
class Enclose:
    """Indent the statements from `node` to its sibling `last` under a header such as `with x:`."""

    node: ast.stmt
    last: ast.stmt
    code: Code


@dataclass(frozen=True)
class Decorate:
    """Add a decorator, without its `@`, closest to the `def`."""

    node: ast.FunctionDef
    code: Code


@dataclass(frozen=True)
class Splice:
    """Replace characters in a file that is not valid Python. One file cannot also get tree edits."""

    source: Source
    start: int
    end: int
    text: str


TreeEdit = Replace | Insert | AddArgument | RemoveArgument | Enclose | Decorate
Edit = TreeEdit | Splice


@dataclass(frozen=True, eq=False)
class Fix:
    """Edits, in any number of files, that are applied together or not at all."""

    edits: tuple[Edit, ...]
    safe: bool = True


def replace(node: ast.expr | ast.stmt, *code: Part) -> Replace:
    return Replace(node, code)


def fix(*edits: Edit, safe: bool = True) -> Fix:
    return Fix(edits, safe)


def source_of(edit: Edit) -> Source:
    return edit.source if isinstance(edit, Splice) else module_of(edit.node)


def helpers_by_path(fixes: Iterable[Fix]) -> dict[str, set[str]]:
    """The names from the support file that these fixes write into each file."""
    found: dict[str, set[str]] = {}
    for edit in (edit for it in fixes for edit in it.edits):
        if names := {part.name for part in getattr(edit, "code", ()) if isinstance(part, Support)}:
            found.setdefault(source_of(edit).path, set()).update(names)
    return found


def quoted(text: str, near: ast.AST) -> str:
    """An identifier-like string as a literal, in the quotes that the file prefers."""
    source = module_of(near).text
    return f"'{text}'" if source.count("'") > source.replace('"""', "").count('"') else f'"{text}"'

"""Reads `codemods.support` as top-level definitions, in the form in which users get them."""

import ast
import re
import symtable
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from codemods import support
from codemods.analysis.source.files import Module
from codemods.analysis.source.scopes import bound_name

_READ_FIRST = ("startup", "distributed", "shards")
_LINE_LENGTH = 110


@dataclass(frozen=True)
class Definition:
    names: frozenset[str]
    needs: frozenset[str]
    code: str
    is_block: bool
    section: str
    """The first line of its module's docstring."""


@cache
def library() -> tuple[list[Definition], set[tuple[str, str, str]]]:
    """The definitions, each after those that it imports, and the imports as (name, module, imported)."""
    folder = Path(support.__file__).parent
    definitions: list[Definition] = []
    imports: set[tuple[str, str, str]] = set()
    seen: set[str] = set()

    def load(stem: str) -> None:
        if stem in seen:
            return
        seen.add(stem)
        module = Module(stem, (folder / f"{stem}.py").read_bytes())
        section = (ast.get_docstring(module.tree) or "").partition("\n")[0].rstrip(".")
        for statement in module.tree.body:
            if isinstance(statement, ast.ImportFrom) and statement.level:
                load(statement.module or "")
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                origin = getattr(statement, "module", "")
                imports.update((bound_name(alias), origin, ast.unparse(alias)) for alias in statement.names)
            elif names := defined_by(statement):
                code = code_of(module, statement)
                is_block = isinstance(statement, ast.FunctionDef | ast.ClassDef)
                definitions.append(Definition(frozenset(names), free_names(code), code, is_block, section))

    for stem in (*_READ_FIRST, *sorted(path.stem for path in folder.glob("[!_]*.py"))):
        load(stem)
    return definitions, imports


def defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return set(map(bound_name, statement.names))
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}


def free_names(code: str) -> frozenset[str]:
    """The global names that code reads."""
    tables, found = [symtable.symtable(code, "support", "exec")], set()
    for table in tables:
        tables += table.get_children()
        found |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    return frozenset(found)


def code_of(module: Module, statement: ast.stmt) -> str:
    """A statement with its comments. Annotations are left out: most are `Any`, and serve only our mypy."""
    first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
    while first > 1 and module.line(first - 1).startswith("#"):
        first -= 1
    position = module.line_starts[first - 1]
    parts: list[str] = []
    for start, end, replacement in sorted(_annotations(module, statement)):
        parts += module.text[position:start], replacement
        position = end
    code = "".join(parts) + module.text[position : module.line_starts[statement.end_lineno or first]]
    code = re.sub(r"  # type: ignore\S*(, \S+)*$", "", code, flags=re.MULTILINE)
    code = re.sub(r"(?m)^(class .*:\n)\n", r"\1", code)
    return re.sub(r"(?m)^( *def \w+\()\n +(.*)\n *(\):)$", _on_one_line, code).replace("\n\n\n", "\n\n")


def _annotations(module: Module, statement: ast.stmt) -> Iterator[tuple[int, int, str]]:
    """The span of each annotation, and the text that takes its place."""
    for node in ast.walk(statement):
        if isinstance(node, ast.arg) and node.annotation:
            start, end = module.span(node)
            has_default = module.text.startswith(" = ", end)
            yield start, end + 3 * has_default, node.arg + "=" * has_default
        elif isinstance(node, ast.FunctionDef) and node.returns:
            start, end = module.span(node.returns)
            yield module.text.rindex(")", 0, start) + 1, end, ""
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield module.span(node.target)[1], module.span(node.annotation)[1], ""
        elif isinstance(node, ast.AnnAssign):
            yield module.line_starts[node.lineno - 1], module.line_starts[node.end_lineno or 0], ""


def _on_one_line(signature: re.Match[str]) -> str:
    joined = "".join(signature.groups())
    return joined if len(joined) <= _LINE_LENGTH else signature[0]

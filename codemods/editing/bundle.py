"""Builds a repository's support file from the definitions in `codemods.support` that it uses."""

import ast
import hashlib
import re
import symtable
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from codemods import support
from codemods.analysis.scopes import bound_name
from codemods.analysis.source import Module
from codemods.editing.transformer import EditError

_HEADER = '''"""Helpers for running this repository on several GPUs. They need only torch.

Added by migrate-ddp. The file is yours: edit it freely.
"""

from __future__ import annotations
'''
_RELEASED = Path(__file__).with_name("released_support.txt")


@dataclass(frozen=True)
class _Definition:
    names: frozenset[str]
    needs: frozenset[str]
    code: str
    is_block: bool


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return set(map(bound_name, statement.names))
    return {
        node.id
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }


def _free_names(code: str) -> frozenset[str]:
    """The global names that code reads, those in its annotations included."""
    tables, found = [symtable.symtable(code, "support", "exec")], set()
    for table in tables:
        tables += table.get_children()
        found |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    annotations = (
        getattr(node, field, None)
        for node in ast.walk(ast.parse(code))
        for field in ("annotation", "returns")
    )
    return frozenset(found | {n.id for a in annotations if a for n in ast.walk(a) if isinstance(n, ast.Name)})


@cache
def _library() -> tuple[list[_Definition], set[tuple[str, str, str]]]:
    """The definitions, each after those that it imports, and the imports as (name, module, imported)."""
    folder = Path(support.__file__).parent
    definitions: list[_Definition] = []
    imports: set[tuple[str, str, str]] = set()
    seen: set[str] = set()

    def load(stem: str) -> None:
        if stem in seen:
            return
        seen.add(stem)
        module = Module(stem, (folder / f"{stem}.py").read_bytes())
        for statement in module.tree.body:
            if isinstance(statement, ast.ImportFrom) and statement.level:
                load(statement.module or "")
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                origin = getattr(statement, "module", "")
                imports.update((bound_name(alias), origin, ast.unparse(alias)) for alias in statement.names)
            elif names := _defined(statement):
                code = _with_comments(module, statement)
                is_block = isinstance(statement, ast.FunctionDef | ast.ClassDef)
                definitions.append(_Definition(frozenset(names), _free_names(code), code, is_block))

    for path in sorted(folder.glob("[!_]*.py")):
        load(path.stem)
    return definitions, imports


def _with_comments(module: Module, statement: ast.stmt) -> str:
    first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
    while first > 1 and module.line(first - 1).startswith("#"):
        first -= 1
    code = module.text[module.line_starts[first - 1] : module.line_starts[statement.end_lineno or first]]
    return re.sub(r"  # type: ignore\S*(, \S+)*$", "", code, flags=re.MULTILINE)


def _import_lines(imports: Iterable[tuple[str, str, str]]) -> str:
    by_origin: dict[str, list[str]] = {}
    sections: tuple[list[str], list[str]] = [], []
    for _, origin, imported in sorted(imports, key=lambda entry: entry[1:]):
        by_origin.setdefault(origin, []).append(imported)
    for origin, names in by_origin.items():
        lines = (
            {origin: f"from {origin} import {', '.join(names)}\n"}
            if origin
            else {n: f"import {n}\n" for n in names}
        )
        for name, line in lines.items():
            sections[re.split(r"\W", name)[0] not in sys.stdlib_module_names].append(line)
    return "".join(f"\n{''.join(section)}" for section in sections if section)


def _closure(names: Iterable[str], present: set[str]) -> tuple[str, str]:
    """The import lines and the code that these names need, beyond the names that are present."""
    definitions, imports = _library()
    by_name = {name: definition for definition in definitions for name in definition.names}
    queue = [by_name[name] for name in names if name not in present]
    for definition in queue:
        queue += {by_name[name] for name in definition.needs - present if name in by_name}.difference(queue)
    needed = {name for definition in queue for name in definition.needs} - present
    code, after_block = "", True
    for definition in definitions:
        if definition in queue:
            code += "\n\n" * (after_block or definition.is_block) + definition.code
            after_block = definition.is_block
    return _import_lines(entry for entry in imports if entry[0] in needed), code


def joins_the_job(names: Iterable[str]) -> bool:
    """Whether any of these helpers depends on `setup()`, and so must come from the same file."""
    return any(map(_reads_the_job, names))


@cache
def _reads_the_job(name: str) -> bool:
    return "class _Job(" in _closure([name], set())[1]


def is_bundle(module: Module) -> bool:
    """Whether a file began as a support file, however it was edited since."""
    return "migrate-ddp" in module.text or any(
        definition.is_block and definition.code in module.text for definition in _library()[0]
    )


def _digest(part: str) -> str:
    return hashlib.sha256(part.replace("\r\n", "\n").encode()).hexdigest()[:10]


def digests() -> set[str]:
    """Of today's definitions and imports. `_RELEASED` lists them, with those of every earlier release."""
    definitions, imports = _library()
    parts = [definition.code for definition in definitions] + [" ".join(entry[1:]) for entry in imports]
    return set(map(_digest, parts))


@cache
def _released() -> set[str]:
    return set(_RELEASED.read_text(encoding="ascii").split())


def _is_unedited(module: Module) -> bool:
    """Whether a support file holds nothing but what some release put there."""
    parts, texts = [], [_HEADER]
    for statement in module.tree.body[2:]:  # after the header
        if isinstance(statement, ast.Import | ast.ImportFrom):
            parts += [f"{getattr(statement, 'module', '')} {ast.unparse(alias)}" for alias in statement.names]
            texts.append(ast.unparse(statement))
        else:
            parts.append(_with_comments(module, statement))
            texts.append(parts[-1])
    is_known = set(map(_digest, parts)) <= _released() | digests()
    return is_known and module.text.split() == "\n".join(texts).split()


def _check_fit(module: Module, code: str) -> None:
    """Private helpers change between releases, so today's code cannot lean on those of an earlier one."""
    current, ours = digests(), _names()
    held = {name: _digest(_with_comments(module, it)) for it in module.tree.body for name in _defined(it)}
    other = {name for name in held.keys() & ours if held[name] not in current}
    is_earlier = any(held[name] in _released() for name in other)
    if is_earlier and any(name.startswith("_") for name in other & _free_names(code)):
        raise EditError(
            f"{module.path} is from an earlier release and was edited, so it can be neither replaced nor "
            "added to; undo the edits, and make them again afterwards"
        )


def _names() -> set[str]:
    return {name for definition in _library()[0] for name in definition.names}


def bundle(names: Iterable[str], existing: Module | None = None) -> str:
    """A support file that defines these names. One that the user has edited is only added to."""
    if existing is None:
        return _HEADER + "".join(_closure(names, set()))
    present = {name for statement in existing.tree.body for name in _defined(statement)}
    newline = "\r\n" if "\r\n" in existing.text else "\n"
    if _is_unedited(existing):
        public = {name for name in present & _names() if not name.startswith("_")}
        return bundle({*public, *names}).replace("\n", newline)
    imports, code = _closure(names, present)
    _check_fit(existing, code)
    return existing.text + (imports + code).replace("\n", newline)


if __name__ == "__main__":
    _RELEASED.write_text("".join(f"{it}\n" for it in sorted(_released() | digests())), encoding="ascii")

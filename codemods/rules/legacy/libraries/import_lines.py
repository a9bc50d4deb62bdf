"""Rewrites an import statement for names that have moved, keeping the layout of the rest."""

import ast
import re
from collections.abc import Iterable, Mapping

from codemods.analysis.source.syntax import module_of, text
from codemods.editing.edits import Replace, replace

Import = ast.Import | ast.ImportFrom


def rewrite_import(statement: Import, targets: Mapping[ast.alias, str]) -> Replace:
    """Rewrites an import so that each alias is bound to its new dotted name in `targets`.

    The names that the file uses stay the same. An empty target removes the alias.
    """
    module, lines = module_of(statement), text(statement)
    offset, old_module = module.span(statement)[0], getattr(statement, "module", None)
    modules = {_module_of(targets.get(alias, f"{old_module}.{alias.name}")) for alias in statement.names}
    new_module = modules.pop() if old_module and len(modules) == 1 and "" not in modules else old_module
    added, kept = [], len(statement.names)
    for alias in reversed(statement.names):
        if (target := targets.get(alias)) is None:
            continue
        first, last = (place - offset for place in module.span(alias))
        name = alias.asname or alias.name
        if old_module and _module_of(target) == new_module:
            lines = lines[:first] + _as(target.rpartition(".")[2], name) + lines[last:]
        else:
            first, last = item_span(lines, first, last)
            lines, kept = lines[:first] + lines[last:], kept - 1
            added.append(_binding(name, target, is_from=bool(old_module)))
    if old_module and new_module != old_module:
        lines = lines.replace(old_module, new_module or "", 1)
    statements = [re.sub(r"\r\n?", "\n", lines)] * bool(kept) + _joined(filter(None, reversed(added)))
    return replace(statement, *filter(None, ["\n".join(statements)]))


def _joined(statements: Iterable[str]) -> list[str]:
    """Merges the statements that import from the same module."""
    found: dict[str, str] = {}
    for statement in statements:
        head, _, name = statement.partition(" import ")
        found[head] = f"{found[head]}, {name}" if name and head in found else statement
    return list(found.values())


def item_span(code: str, first: int, last: int) -> tuple[int, int]:
    """The span to delete for one item of a list: with a comma, or its whole line if it is alone there."""
    before = code[:first].rstrip(" \t")
    starts_line = before.endswith("\n") and not before.rstrip().endswith("\\")
    if starts_line and (rest := re.compile(r",?[ \t]*\r?\n").match(code, last)):
        return len(before), rest.end()
    if after := re.compile(r"\s*,[\s\\]*(?=[^\s\\#)])|\s*,[ \t]*(?=#)").match(code, last):
        return first, after.end()
    before = before.rstrip(" \t\r\n\\")
    if before.endswith(",") and "#" not in before.rpartition("\n")[2]:
        return len(before) - 1, last
    after = re.compile(r"\s*,").match(code, last)
    return first, after.end() if after else last


def _module_of(target: str) -> str:
    """The module that a dotted name belongs to. Empty if the target is another kind of expression."""
    return target.rpartition(".")[0] if re.fullmatch(r"[\w.*]+", target) else ""


def _as(name: str, spelling: str) -> str:
    return name if name == spelling else f"{name} as {spelling}"


def _binding(name: str, target: str, is_from: bool) -> str:
    """The statement that binds `name` to `target`. Empty if none is needed."""
    if not target or target == name:
        return f"import {name}" if target in MODULES else ""
    if "." in name:
        return f"import {target}"
    if target in MODULES or not is_from:
        return f"import {_as(target, name)}"
    if module := _module_of(target):
        return f"from {module} import {_as(target.rpartition('.')[2], name)}"
    return f"{name} = {target}"


MODULES = ("joblib", "math", "numpy", "pickle")
"""The replacements without a dot that are not builtins."""

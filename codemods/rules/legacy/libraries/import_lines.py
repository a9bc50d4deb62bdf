"""Rewrites an import statement for names that have moved, keeping the layout of the rest."""

import ast
import re
from collections.abc import Iterable, Mapping

from codemods.analysis.source.syntax import module_of, text
from codemods.editing.edits import Replace, replace

Import = ast.Import | ast.ImportFrom


def moved(statement: Import, targets: Mapping[ast.alias, str]) -> Replace:
    """Each name keeps its spelling in the file, and is bound to its target. An empty target drops it."""
    module, lines = module_of(statement), text(statement)
    offset, home = module.span(statement)[0], getattr(statement, "module", None)
    homes = {_home(targets.get(alias, f"{home}.{alias.name}")) for alias in statement.names}
    new_home = homes.pop() if home and len(homes) == 1 and "" not in homes else home
    added, kept = [], len(statement.names)
    for alias in reversed(statement.names):
        if (target := targets.get(alias)) is None:
            continue
        first, last = (place - offset for place in module.span(alias))
        name = alias.asname or alias.name
        if home and _home(target) == new_home:
            lines = lines[:first] + _as(target.rpartition(".")[2], name) + lines[last:]
        else:
            first, last = item_span(lines, first, last)
            lines, kept = lines[:first] + lines[last:], kept - 1
            added.append(_binding(name, target, is_from=bool(home)))
    if home and new_home != home:
        lines = lines.replace(home, new_home or "", 1)
    statements = [re.sub(r"\r\n?", "\n", lines)] * bool(kept) + _joined(filter(None, reversed(added)))
    return replace(statement, *filter(None, ["\n".join(statements)]))


def _joined(statements: Iterable[str]) -> list[str]:
    """One statement for the names that come from one module."""
    found: dict[str, str] = {}
    for statement in statements:
        head, _, name = statement.partition(" import ")
        found[head] = f"{found[head]}, {name}" if name and head in found else statement
    return list(found.values())


def item_span(code: str, first: int, last: int) -> tuple[int, int]:
    """An item of a list with one of its commas, or with its line if it has one to itself."""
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


def _home(target: str) -> str:
    return target.rpartition(".")[0] if re.fullmatch(r"[\w.*]+", target) else ""


def _as(name: str, spelling: str) -> str:
    return name if name == spelling else f"{name} as {spelling}"


def _binding(name: str, target: str, is_from: bool) -> str:
    if not target or target == name:
        return f"import {name}" if target in MODULES else ""
    if "." in name:
        return f"import {target}"
    if target in MODULES or not is_from:
        return f"import {_as(target, name)}"
    if home := _home(target):
        return f"from {home} import {_as(target.rpartition('.')[2], name)}"
    return f"{name} = {target}"


MODULES = ("joblib", "math", "numpy", "pickle")
"""The replacements without a dot that are not builtins."""

"""Where a project imports or reads a name from the table."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from codemods.analysis.inference.project import Project
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module, per_file
from codemods.analysis.source.syntax import is_load, last_name, module_of, parent
from codemods.rules.legacy.libraries import releases
from codemods.rules.legacy.libraries.entries import Entry, by_name
from codemods.rules.legacy.libraries.fallbacks import has_fallback
from codemods.rules.legacy.libraries.spelling import imports_behind


def imported(project: Project, module: Module) -> dict[ast.alias, list[Entry]]:
    """The imports of a name or module that the table lists, or of a member of such a module."""
    found = {}
    for alias, dotted, entries in _imported(module):
        is_own = project.imports.root(module.path, dotted.partition(".")[0]) is not None
        if not is_own and (applicable := _applicable(project, entries, alias)):
            found[alias] = applicable
    return found


@per_file
def _imported(module: Module) -> list[tuple[ast.alias, str, list[Entry]]]:
    table, found = by_name(False), []
    for statement in module.imports:
        home = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
        for alias in () if getattr(statement, "level", 0) else statement.names:
            prefix = dotted = home + alias.name
            while prefix and prefix not in table:
                prefix = prefix.rpartition(".")[0]
            if prefix:
                found.append((alias, dotted, [_within(entry, dotted) for entry in table[prefix]]))
    return found


def _within(entry: Entry, dotted: str) -> Entry:
    """The entry for a member of a module that has moved."""
    if entry.change.new is None or entry.name == dotted:
        return entry
    new = entry.change.new + dotted.removeprefix(entry.name)
    return replace(entry, name=dotted, change=replace(entry.change, new=new))


def read(project: Project) -> Iterator[tuple[ast.expr, list[Entry]]]:
    """Each read of a `library.name` that the table lists, including names from a star import."""
    spellings: dict[str, set[str]] = {}
    for module in project.modules:
        for name, others in module.renamed.items():
            spellings.setdefault(name.rpartition(".")[2], set()).update(others)
    found: dict[ast.expr, list[Entry]] = {}
    restored = set()
    for last, owners in _owners().items():
        if not (modules := project.mentioning(last)):
            continue
        written = owners.union(*(spellings.get(owner, ()) for owner in owners))
        is_method = any(owner.endswith("()") for owner in owners)
        for module in modules:
            attributes = module.attributes.get(last, ())
            nodes: list[ast.Name | ast.Attribute]
            nodes = [node for node in attributes if is_method or last_name(node.value) in written]
            if last in module.names and "*" in module.identifiers:
                nodes += [node for node in module.names[last] if not scopes.bindings(node)]
            for node in nodes:
                for name in by_name(False).keys() & _names(project, node):
                    if not is_load(node):
                        restored.add(name)  # the project patches it back, as in `np.int = int`
                    elif applicable := _applicable(project, by_name(False)[name], node):
                        found[node] = applicable
    for place, entries in found.items():
        if (
            entries[0].name not in restored
            and parent(place) not in found
            and not _is_imported(project, place)
        ):
            yield place, entries


def _names(project: Project, node: ast.Name | ast.Attribute) -> set[str]:
    if isinstance(node, ast.Name) or is_load(node):
        return project.names(node)
    return {f"{owner}.{node.attr}" for owner in project.names(node.value)}


def _is_imported(project: Project, node: ast.expr) -> bool:
    """Whether it is read through an import that is fixed itself, as in `from torch import _six`."""
    aliases = imported(project, module_of(node))
    return any(
        it in aliases and aliases[it][-1].change.new and "." not in it.name for it in imports_behind(node)
    )


@cache
def _owners() -> dict[str, set[str]]:
    """Maps the last part of each name in the table to the parts before it, as in `{"Inf": {"numpy"}}`."""
    found: dict[str, set[str]] = {}
    for *outer, last in (name.split(".") for name in by_name(False)):
        if outer:
            found.setdefault(last, set()).add(outer[-1])
    return found


def _applicable(project: Project, entries: list[Entry], node: ast.AST) -> list[Entry]:
    """The entries, or none if the installed release still has the name or the code has a fallback."""
    return entries if releases.is_reached(project, entries[0].release) and not has_fallback(node) else []

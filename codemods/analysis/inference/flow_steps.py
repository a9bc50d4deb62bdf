"""Follows a value back to where it is made, and on to where it is used."""

import ast
from collections.abc import Callable, Iterable, Iterator

from codemods.analysis.inference.classes import class_around, own_attribute
from codemods.analysis.inference.project import Project
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    assigned_value,
    call_taking,
    function_of,
    last_name,
    parent,
    string,
    targets_of,
)

_MAX_NODES = 500


def closure(first: Iterable[ast.expr], step: Callable[[ast.expr], Iterable[ast.expr]]) -> list[ast.expr]:
    """These expressions, and all that any number of steps lead to."""
    found = list(dict.fromkeys(first))
    seen, limit = set(found), len(found) + _MAX_NODES
    for node in found:
        for other in step(node) if len(found) < limit else ():
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found


def assigned(node: ast.expr) -> list[ast.expr]:
    """What a variable was given. Empty unless every assignment writes it out."""
    values = [_given(binding) for binding in scopes.bindings(node)] if isinstance(node, ast.Name) else []
    return [] if None in values else list(filter(None, values))


def origins(project: Project, node: ast.expr) -> list[ast.expr]:
    """The expressions that variables, parameters and `self` attributes hand on to this one."""
    return [it for it in closure([node], lambda it: _earlier(project, it)) if not _earlier(project, it)]


def _earlier(project: Project, node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    stores = stores_of(project, node)
    passed = [value for it in stores if isinstance(it, ast.arg) for value in project.calls.passed_to(it)[0]]
    return passed + list(filter(None, map(_given, stores)))


def stores_of(project: Project, node: ast.expr) -> list[ast.AST]:
    """What can have set a variable or a `self` attribute."""
    if isinstance(node, ast.Name):
        return [*scopes.bindings(node)]
    if (name := own_attribute(node)) and (cls := class_around(node)):
        return [*project.classes.stores(project.classes.family(cls), name)]
    return []


def _given(target: ast.AST) -> ast.expr | None:
    outer = parent(target)
    return outer.context_expr if isinstance(outer, ast.withitem) else assigned_value(target)


def next_reads(project: Project, node: ast.expr) -> Iterator[ast.expr]:
    """Where a value is read again: from a variable, an attribute or a parameter, or as a call's result."""
    outer, call, function = parent(node), call_taking(node), function_of(node)
    for target in targets_of(node):
        yield from project.containers.reads(target)
    if isinstance(outer, ast.IfExp) and outer.test is not node:
        yield outer
    if isinstance(outer, ast.Return) and function:
        yield from (caller for caller, _ in project.calls.callers(function))
    if call and last_name(call.func) == "register_buffer" and call.args[1:2] == [node]:
        if (name := string(call.args[0])) and (cls := class_around(call)):
            yield from project.classes.family_accesses(cls, name)
    elif call:
        yield from (
            use for parameter in project.calls.receivers(node, call) for use in scopes.uses(parameter)
        )

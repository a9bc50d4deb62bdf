"""Follows a value back to what a variable was given, and on to where it is read.

self.loader = loader        # `sources` of `self.loader` has `loader`, and `origins` what callers pass for it
for batch in self.loader:   # `next_reads` of `loader` has this `self.loader`
"""

import ast
from collections.abc import Callable, Iterable, Iterator

from codemods.analysis.inference.classes import class_around, own_attribute
from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.project import Project
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    assigned_value,
    call_taking,
    function_of,
    is_load,
    last_name,
    parent,
    string,
    targets_of,
)

_MAX_NODES = 500


def follow(starts: Iterable[ast.expr], step: Callable[[ast.expr], Iterable[ast.expr]]) -> list[ast.expr]:
    """These expressions and those that repeated steps lead to, nearest first, up to a few hundred."""
    return list(reachable(starts, step, _MAX_NODES))


def stores_of(project: Project, node: ast.expr) -> list[ast.AST]:
    """The assignments and parameters that can have set a variable or a `self` attribute."""
    if isinstance(node, ast.Name):
        return [*scopes.bindings(node)]
    if (name := own_attribute(node)) and (cls := class_around(node)):
        return [*project.classes.stores(project.classes.family(cls), name)]
    return []


def assigned(node: ast.expr) -> list[ast.expr]:
    """What is assigned to a variable in its own file. Empty unless all of that is written out."""
    values = [_given(binding) for binding in scopes.bindings(node)] if isinstance(node, ast.Name) else []
    return [] if None in values else list(filter(None, values))


def sources(project: Project, node: ast.expr) -> list[ast.expr | None]:
    """What a variable, parameter or attribute was given. None stands for a value that is not written out."""
    stores = stores_of(project, node)
    if isinstance(node, ast.Attribute) and not own_attribute(node):
        stores = [it for it in _same_name(project, node) if not is_load(it)]
    found: list[ast.expr | None] = []
    for store in stores:
        if isinstance(store, ast.arg):
            passed, complete = project.calls.passed_to(store)
            found += passed if complete else [*passed, None]
        else:
            found.append(_given(store))
    return found or [None]


def origins(project: Project, node: ast.expr) -> list[ast.expr]:
    """Where `sources` ends, when it is repeated through variables, parameters and `self` attributes."""

    def step(it: ast.expr) -> list[ast.expr]:
        if isinstance(it, ast.IfExp):
            return [it.body, it.orelse]
        return list(filter(None, sources(project, it))) if stores_of(project, it) else []

    return [it for it in follow([node], step) if not step(it)]


def _given(target: ast.AST) -> ast.expr | None:
    outer = parent(target)
    return outer.context_expr if isinstance(outer, ast.withitem) else assigned_value(target)


def _same_name(project: Project, node: ast.Attribute) -> Iterator[ast.Attribute]:
    """Every attribute of this name on an object other than `self`."""
    return (it for it in project.attributes(node.attr) if not own_attribute(it))


def holders_of(project: Project, value: ast.expr) -> list[ast.AST]:
    """The targets that a value is assigned to, and the parameters that a call passes it to."""
    call = call_taking(value)
    return [*targets_of(value), *(project.calls.receivers(value, call) if call else ())]


def reads(project: Project, target: ast.AST) -> list[ast.expr]:
    """The reads of a variable, parameter or attribute. Other than on `self`, attributes match by name."""
    if isinstance(target, ast.Name | ast.arg):
        return list(scopes.uses(target))
    if not isinstance(target, ast.Attribute):
        return []
    if own_attribute(target) and (cls := class_around(target)):
        return [it for it in project.classes.family_accesses(cls, target.attr) if is_load(it)]
    return [it for it in _same_name(project, target) if is_load(it)]


def holder_reads(project: Project, value: ast.expr) -> list[ast.expr]:
    """The `reads` of each of the `holders_of` a value."""
    return [read for holder in holders_of(project, value) for read in reads(project, holder)]


def next_reads(project: Project, node: ast.expr) -> Iterator[ast.expr]:
    """As `holder_reads`, also through `return` and `register_buffer`, but never by an attribute's name."""
    outer, call, function = parent(node), call_taking(node), function_of(node)
    for holder in holders_of(project, node):
        yield from project.containers.reads(holder)
    if isinstance(outer, ast.IfExp) and outer.test is not node:
        yield outer
    if isinstance(outer, ast.Return) and function:
        yield from project.calls.calls_of(function)
    is_buffer = call and last_name(call.func) == "register_buffer" and call.args[1:2] == [node]
    if call and is_buffer and (name := string(call.args[0])) and (cls := class_around(call)):
        yield from project.classes.family_accesses(cls, name)

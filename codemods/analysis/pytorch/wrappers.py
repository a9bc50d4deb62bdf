"""Where DataParallel is applied, to what, and where the wrapper is used.

model = nn.DataParallel(net)    # a wrap
train(model.cuda())             # uses of the wrapper
"""

import ast
from collections.abc import Iterable, Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import class_around, own_attribute
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import UNKNOWN, Class, Container, External, Instance, Value, Values
from codemods.analysis.source import scopes
from codemods.analysis.source.imports import SUPPORT_MODULE
from codemods.analysis.source.syntax import (
    argument,
    call_of,
    call_taking,
    function_of,
    is_load,
    parent,
    targets_of,
)


def wraps(project: Project) -> dict[ast.Call, ast.expr]:
    """Each call that makes a wrapper which replicates, with the expression that it wraps."""
    references = project.references_to(*torch_api.WRAPPERS - {torch_api.DISTRIBUTED})
    calls = (call for reference in references for call in wrapper_calls(project, reference))
    return {call: module for call in calls if (module := torch_api.wrapped_argument(call))}


def wrapper_calls(project: Project, reference: ast.expr) -> list[ast.Call]:
    """The call of a reference such as `nn.DataParallel` or, for a base class, those of its subclasses."""
    if not isinstance(base := parent(reference), ast.ClassDef):
        return list(filter(None, [call_of(reference)]))
    return [
        call
        for cls in (base, *project.classes.descendants(base))
        for call in map(call_of, project.calls.mentions(cls.name))
        if call and any(_may_be(value, cls) for value in project.infer(call.func))
    ]


def _may_be(value: Value, cls: ast.ClassDef) -> bool:
    """An import that could not be resolved may still lead to the project's class."""
    is_unresolved = isinstance(value, External) and not value.name.startswith(("torch", SUPPORT_MODULE))
    return is_unresolved or value in (Class(cls), UNKNOWN)


def wrapper_uses(project: Project) -> list[ast.expr]:
    """Every expression that can be a wrapper, found by following each wrap to where it is used."""
    queue: list[ast.expr] = list(project.fact(wraps))
    seen = set(queue)
    for node in queue:
        fresh = [use for use in dict.fromkeys(_next_uses(project, node)) if use not in seen]
        seen.update(fresh)
        queue += (use for use in fresh if any(map(project.classes.is_wrapper, project.infer(use))))
    return queue


def _next_uses(project: Project, node: ast.expr) -> Iterator[ast.expr]:
    outer, function = parent(node), function_of(node)
    if isinstance(outer, ast.Attribute) and outer.attr in torch_api.MODULE_CONVERSIONS:
        yield from filter(None, [call_of(outer)])
    if call := call_taking(node):
        yield call
        yield from (
            use for parameter in project.calls.receivers(node, call) for use in scopes.uses(parameter)
        )
    if isinstance(outer, ast.IfExp):
        yield outer
    if function and isinstance(parent(outer) if isinstance(outer, ast.Tuple) else outer, ast.Return):
        for caller in project.calls.calls_of(function):
            yield caller
            rows = (row.elts for row in targets_of(caller) if isinstance(row, ast.Tuple))
            yield from (read for row in rows for target in row for read in _reads(project, target))
    yield from (read for target in targets_of(node) for read in _reads(project, target))


def _reads(project: Project, target: ast.expr) -> Iterable[ast.expr]:
    if isinstance(target, ast.Attribute):
        return filter(is_load, project.attributes(target.attr))
    return project.containers.reads(target)


def wrapped_values(project: Project) -> Values:
    return project.inference.union(project.fact(wraps).values())


def outer_classes(project: Project) -> set[ast.ClassDef]:
    """The classes that hold a wrapper and are not wrapped themselves: their `forward` runs once."""
    found: set[ast.ClassDef] = set()
    for wrap in project.fact(wraps):
        outer = parent(wrap)
        for reference in project.containers.references(outer if isinstance(outer, ast.IfExp) else wrap):
            if any(map(own_attribute, targets_of(reference))) and (cls := class_around(reference)):
                found.add(cls)
            elif call := call_taking(reference):
                built = project.classes.named_by(call.func)
                found.update(base for cls in built for base in project.classes.mro(cls))
    if not found:
        return found
    wrapped = (value.cls for value in project.fact(wrapped_values) if isinstance(value, Instance))
    return found - {base for cls in wrapped for base in project.classes.mro(cls)}


def pickles_wrapper(project: Project) -> bool:
    """Whether any checkpoint holds a whole wrapper, which must be told about the ranks when it is loaded."""
    for module in project.modules:
        for call in module.calls("save") if "torch" in module.text else ():
            saved = argument(call, 0, "obj")
            if saved and project.names(call.func) & {"torch.save", f"{SUPPORT_MODULE}.save"}:
                values = project.infer(saved) if not isinstance(saved, ast.Call) else frozenset()
                if any(isinstance(value, Container) for value in values):
                    values = project.containers.leaves(values)
                if any(map(project.classes.is_wrapper, values)):
                    return True
    return False

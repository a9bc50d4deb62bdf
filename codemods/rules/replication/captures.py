"""Which modules a function, a partial or a helper object holds on to."""

import ast

from codemods.analysis import scopes
from codemods.analysis.attributes import Attribute
from codemods.analysis.classes import class_of, is_self, method_around, own_attribute
from codemods.analysis.project import Project
from codemods.analysis.registry import Registry
from codemods.analysis.syntax import (
    Callable,
    arguments,
    inside,
    is_load,
    parent,
    root_of,
    within,
)
from codemods.analysis.values import UNKNOWN, Function, Instance, Made, Tensor, Value

_HOLD_THEIR_ARGUMENTS = ("functools.partial", "weakref.ref", "weakref.proxy", "types.MethodType")


def captured_by(attribute: Attribute) -> set[ast.ClassDef]:
    """The module classes whose `self`, with its weights, an attribute holds in some indirect way."""
    direct = {value for value in attribute.values if not attribute.project.classes.is_layer(value)}
    return {cls for value in direct | attribute.items for cls in _captured(attribute.project, value, set())}


def _captured(project: Project, value: Value, seen: set[Value]) -> list[ast.ClassDef]:
    if value in seen:
        return []
    seen.add(value)
    match value:
        case Instance(cls, None) if project.classes.is_module(cls):
            return [cls]
        case Function(function, bound):
            cls = class_of(method_around(function.args))
            holds_self = bound or not class_of(function)
            return (
                [cls]
                if cls and holds_self and project.classes.is_module(cls) and _uses_weights(project, function)
                else []
            )
        case Made(name, call) if name in _HOLD_THEIR_ARGUMENTS:
            given = arguments(call)
        case Instance(cls, ast.Call() as call) if not project.classes.is_module(cls):
            given = arguments(call)
        case _:
            return []
    found = [cls for node in given for held in project.infer(node) for cls in _captured(project, held, seen)]
    weighty = (node for node in given if own_attribute(root_member(node)) and _has_weights(project, node))
    return found + [cls for node in weighty if (cls := class_of(method_around(node)))]


def root_member(node: ast.expr) -> ast.AST | None:
    """`self.a` for `self.a.b[0]`."""
    root = root_of(node)
    return parent(root) if is_self(root) and root is not node else None


def _has_weights(project: Project, node: ast.expr) -> bool:
    registry = project.fact(Registry)
    values = project.containers.leaves(project.infer(node))
    return any(
        registry.has_weights(v) or (isinstance(v, Tensor) and not (v.on_host and v.shape == "scalar"))
        for v in values
    )


def _uses_weights(project: Project, function: Callable) -> bool:
    """Whether a function computes with the tensors or layers of the `self` that it was made with."""
    cls = class_of(method_around(function.args))
    assert cls is not None
    family = project.classes.family(cls)
    for body in project.calls.reach([function]):
        if not isinstance(body, Callable) or class_of(method_around(body.args)) not in family:
            continue
        for node in within(body, ast.Attribute):
            if (
                own_attribute(node)
                and is_load(node)
                and (_has_weights(project, node) or _is_unknown_layer(project, node))
            ):
                return True
    free = (node for node in within(function, ast.Name) if is_load(node) and not is_self(node))
    closed = (
        n for n in free if any(method_around(b) and not inside(b, function) for b in scopes.bindings(n))
    )
    defaults = [*function.args.defaults]
    return any(_has_weights(project, node) for node in (*closed, *defaults))


def _is_unknown_layer(project: Project, node: ast.Attribute) -> bool:
    outer = parent(node)
    return isinstance(outer, ast.Call) and outer.func is node and UNKNOWN in project.infer(node)

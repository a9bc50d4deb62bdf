"""Finds the modules that a closure, a bound method, a `partial` or a helper object keeps a reference to."""

import ast

from codemods.analysis.inference.classes import class_around, class_of, is_self, method_around, own_attribute
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import UNKNOWN, Function, Instance, Made, Tensor, Value, one
from codemods.analysis.pytorch.inherited_attributes import Attribute
from codemods.analysis.pytorch.registry import Registry
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Callable,
    arguments,
    inside,
    is_load,
    parent,
    root_of,
    targets_of,
    within,
)
from codemods.rules.replication.helpers.registration import holds_registered

_HOLD_THEIR_ARGUMENTS = ("functools.partial", "weakref.ref", "weakref.proxy", "types.MethodType")


def captured_by(attribute: Attribute) -> set[ast.ClassDef]:
    """The module classes whose weights an attribute reaches through such a reference."""
    direct = {value for value in attribute.values if not attribute.project.classes.is_layer(value)}
    return {cls for value in direct | attribute.items for cls in _captured(attribute.project, value, set())}


def _captured(project: Project, value: Value, seen: set[Value]) -> list[ast.ClassDef]:
    if value in seen:
        return []
    seen.add(value)
    match value:
        case Instance(cls, None) if project.classes.is_module(cls):
            return [cls]
        case Function(function, bound) if bound or not class_of(function):
            owner = project.classes.module_around(function.args)
            return [owner] if owner and _uses_weights(project, function, owner) else []
        case Made(name, call) if name in _HOLD_THEIR_ARGUMENTS:
            given = arguments(call)
        case Instance(cls, ast.Call() as call) if not project.classes.is_module(cls):
            given = [node for node in arguments(call) if _is_kept_layer(project, node, call)]
        case _:
            return []
    found = [cls for node in given for held in project.infer(node) for cls in _captured(project, held, seen)]
    members = (node for node in given if is_self(root_of(node)) and _has_weights(project, node))
    return found + [owner for node in members if (owner := project.classes.module_around(node))]


def _is_kept_layer(project: Project, node: ast.expr, call: ast.Call) -> bool:
    """Whether this argument is a module, and the constructor stores it."""
    uses = (use for parameter in project.calls.receivers(node, call) for use in scopes.uses(parameter))
    return any(map(project.classes.is_layer, project.infer(node))) and any(map(targets_of, uses))


def owners_of_shared_layers(attribute: Attribute) -> set[ast.ClassDef]:
    """The parent classes that register the layers which this attribute only refers to.

    An example is `Child(self.shared)`, where the child stores `[shared]`.
    """
    project, classes = attribute.project, attribute.project.classes
    registry = project.fact(Registry)
    items = [
        i
        for i in attribute.items
        if registry.has_weights(i) or (isinstance(i, Tensor) and i.role == "parameter")
    ]
    if (
        not items
        or holds_registered(attribute)
        or any(item in registry.below(one(Instance(attribute.cls))) for item in items)
    ):
        return set()
    builders = (
        call
        for method in classes.methods(attribute.cls, "__init__")
        for call, _ in project.calls.callers(method)
    )
    places = [*builders, *attribute.stores]
    owners = {owner for place in places if (owner := project.classes.module_around(place))}
    others = owners.difference(classes.family(attribute.cls))
    return {owner for owner in others if all(registry.is_registered(item, owner) for item in items)}


def _has_weights(project: Project, node: ast.expr) -> bool:
    registry = project.fact(Registry)
    values = project.containers.leaves(project.infer(node))
    return any(
        registry.has_weights(v) or (isinstance(v, Tensor) and not (v.on_host and v.shape == "scalar"))
        for v in values
    )


def _uses_weights(project: Project, function: Callable, cls: ast.ClassDef) -> bool:
    """Whether a function computes with the tensors or layers of the `self` that it was made with."""
    family = project.classes.family(cls)
    for body in project.calls.reach([function]):
        if not isinstance(body, Callable) or class_around(body.args) not in family:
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

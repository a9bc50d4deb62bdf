"""Infers what the attributes of objects, classes and modules hold.

self.head = nn.Linear(4, 2)    # so `net.head` is a layer, and `net.head.weight` a parameter
model.module                   # what the wrapper was given
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import class_of
from codemods.analysis.inference.values import (
    ANYTHING,
    NOTHING,
    Class,
    Container,
    Device,
    External,
    Function,
    Instance,
    Made,
    Namespace,
    Plain,
    Tensor,
    Value,
    Values,
    one,
)
from codemods.analysis.source import scopes
from codemods.analysis.source.imports import SUPPORT_MODULE
from codemods.analysis.source.syntax import (
    Def,
    argument,
    decorated,
    function_of,
    last_name,
    module_of,
    returned,
    string,
)

if TYPE_CHECKING:
    from codemods.analysis.inference.project import Project

_MAX_SUBCLASSES = 48
_MAX_NAME = 120


class Members:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._definitions = cache(self._find_definitions)

    def read(self, node: ast.Attribute) -> Values:
        """What an attribute holds where it is read. Assignments earlier in the function take precedence."""
        earlier = NOTHING
        if stores := self._stores_beside(node):
            found, certain = scopes.reaching(node, stores, function_of(node) or module_of(node).tree)
            earlier = self._project.inference.union(found)
            if certain:
                return earlier
        if isinstance(node.value, ast.Call) and last_name(node.value.func) == "super":
            return self._inherited(node)
        return earlier.union(*(self.of(owner, node.attr) for owner in self._project.infer(node.value)))

    def _stores_beside(self, node: ast.Attribute) -> list[ast.Attribute]:
        """The assignments to the same `a.b` in the same function."""
        module = module_of(node)
        key = ("stores", node.attr)
        if key not in module.memo:
            module.memo[key] = [n for n in module.attributes[node.attr] if isinstance(n.ctx, ast.Store)]
        if not module.memo[key] or isinstance(function := function_of(node), ast.Lambda):
            return []
        owner = last_name(node.value)
        return [
            n
            for n in module.memo[key]
            if owner and last_name(n.value) == owner and function_of(n) is function
        ]

    def _inherited(self, node: ast.Attribute) -> Values:
        classes = self._project.classes
        if not (cls := class_of(function_of(node))):
            return ANYTHING
        if members := classes.members(cls, node.attr, skip_own=True):
            return self._bound(members)
        return (
            frozenset(External(f"{base}().{node.attr}") for base in classes.external_bases(cls)) or ANYTHING
        )

    def of(self, owner: Value, name: str) -> Values:
        """What `owner.name` holds."""
        if name == "module" and self._project.classes.is_wrapper(owner):
            call = owner.call if isinstance(owner, Made | Instance) else None
            wrapped = torch_api.wrapped_argument(call) if call else None
            inner = self._project.infer(wrapped) - {owner} if wrapped else ANYTHING  # `self.a = wrap(self.a)`
            # A function that wraps in one of two ways looks as if it wrapped twice: drop the inner one.
            return frozenset(it for it in inner if not self._project.classes.is_wrapper(it)) or inner
        match owner:
            case Instance():
                return self._instance_member(owner, name)
            case External(prefix) if len(prefix) < _MAX_NAME:
                return one(External(torch_api.canonical(f"{prefix}.{name}")))
            case Made(maker) if torch_api.is_layer(maker) and name in ("weight", "bias"):
                return one(Tensor("sized", "parameter"))
            case Made(maker) if len(maker) < _MAX_NAME:
                return one(External(f"{maker}().{name}"))
            case Namespace(location):
                return self._project.exports.exported(location, name) or ANYTHING
            case Class(cls) if name == "apply" and self._project.classes.is_autograd_function(cls):
                return frozenset(
                    Function(method, True) for method in self._project.classes.methods(cls, "forward")
                )
            case Class(cls):
                return self._bound(self._project.classes.members(cls, name), instance=False) or ANYTHING
            case Container("record", ast.Call() as maker):
                field = argument(maker, None, name)
                return (
                    self._project.infer(field)
                    if field
                    else self._project.containers.item(one(owner), None) | ANYTHING
                )
            case Tensor() if name in ("data", "grad", "T"):
                return one(
                    replace(
                        owner, role="trainable" if name == "T" and owner.role != "constant" else "constant"
                    )
                )
            case Tensor() if name == "device":
                return one(Device("fixed"))
            case Tensor() | Plain() if name in torch_api.METADATA:
                return one(Plain("other"))
            case Plain("none"):
                return NOTHING
        return ANYTHING

    def _instance_member(self, owner: Instance, name: str) -> Values:
        classes = self._project.classes
        if not owner.call and len(classes.descendants(owner.cls)) > _MAX_SUBCLASSES:
            return ANYTHING | self._bound(classes.members(owner.cls, name))
        stores, members, registrations = self._definitions(owner.cls, bool(owner.call), name)
        found = self._project.inference.union(stores)
        if members:
            found |= self._bound(members)
        for call in registrations:
            found |= self.registered_by(call)
        if found or stores:
            return found
        bases = classes.external_bases(owner.cls) - {"object", torch_api.MODULE}
        if name in ("weight", "bias") and any(map(torch_api.is_layer, bases)):
            return one(Tensor("sized", "parameter"))
        return frozenset(External(f"{base}().{name}") for base in bases) or ANYTHING

    def _find_definitions(
        self, cls: ast.ClassDef, is_exact: bool, name: str
    ) -> tuple[list[ast.Attribute], list[scopes.Binding], list[ast.Call]]:
        """Where an attribute is assigned, defined and registered: for a class, or also for its subclasses."""
        classes = self._project.classes
        possible = [cls] if is_exact else [cls, *classes.descendants(cls)]
        family = classes.mro(cls) if is_exact else classes.family(cls)
        calls = classes.registrations(family, *torch_api.REGISTRATIONS)
        return (
            classes.lasting_stores(family, name),
            list(dict.fromkeys(member for owner in possible for member in classes.members(owner, name))),
            [call for call in calls if len(call.args) > 1 and string(call.args[0]) == name],
        )

    def registered_by(self, call: ast.Call) -> Values:
        """What `register_buffer` or its like adds to a module."""
        is_buffer = last_name(call.func) == "register_buffer"
        return one(Tensor()) if is_buffer else self._project.infer(call.args[1])

    def _bound(self, members: Iterable[ast.AST], instance: bool = True) -> Values:
        """The values of a class's members when they are read: methods are bound, and properties called."""
        found = NOTHING
        for member in members:
            if not isinstance(member, Def):
                descriptors = (
                    v for v in self._project.infer(member) if isinstance(v, Made) and SUPPORT_MODULE in v.name
                )
                found |= self._project.infer(member).difference(descriptors)
            elif decorated(member, "property", "cached_property"):
                found |= self._project.inference.union(returned(member))
            elif not decorated(member, "setter"):
                bound = decorated(member, "classmethod") or (
                    instance and not decorated(member, "staticmethod")
                )
                found |= {Function(member, bound)}
        return found

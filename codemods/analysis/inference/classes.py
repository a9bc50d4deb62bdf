"""The class hierarchy across files, and where each attribute is set.

class Head(Base):    # an nn.Module if `Base` is one, in whatever file
    def __init__(self): self.scale = 2
"""

from __future__ import annotations

import ast
from collections.abc import Collection
from functools import cache, cached_property
from typing import TYPE_CHECKING

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.values import Class, External, Instance, Made, Value
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import Def, decorated, function_of, module_of, parent, start, within

if TYPE_CHECKING:
    from codemods.analysis.inference.project import Project

_OTHER_MODULE_BASES = ("ScriptModule", "LightningModule", "PreTrainedModel", "MessagePassing")


def class_of(function: ast.AST | None) -> ast.ClassDef | None:
    """The class that a function is a method of."""
    owner = parent(function) if isinstance(function, Def) else None
    return owner if isinstance(owner, ast.ClassDef) else None


def method_around(node: ast.AST) -> Def | None:
    """The method that a node stands in, at any depth of nested functions."""
    function = function_of(node)
    while function is not None:
        if isinstance(function, Def) and isinstance(parent(function), ast.ClassDef):
            return function
        function = function_of(function)
    return None


def class_around(node: ast.AST) -> ast.ClassDef | None:
    """The class in one of whose methods a node stands."""
    return class_of(method_around(node))


def is_constructor(function: ast.AST | None) -> bool:
    return isinstance(function, Def) and function.name == "__init__"


def self_name(method: Def | None) -> str | None:
    """The name of a method's `self` parameter."""
    if method is None or decorated(method, "staticmethod", "classmethod"):
        return None
    positional = method.args.posonlyargs or method.args.args
    return positional[0].arg if positional else None


def is_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == self_name(method_around(node))


def own_attribute(node: ast.AST | None) -> str | None:
    """`x` for `self.x`."""
    return node.attr if isinstance(node, ast.Attribute) and is_self(node.value) else None


class Classes:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._lineages: dict[ast.ClassDef, tuple[list[ast.ClassDef], set[str]]] = {}
        self._families: dict[ast.ClassDef, list[ast.ClassDef]] = {}
        self._descendants: dict[ast.ClassDef, list[ast.ClassDef]] = {}
        self._accesses = cache(_accesses)

    @cached_property
    def all(self) -> list[ast.ClassDef]:
        return [cls for module in self._project.modules for cls in module.nodes(ast.ClassDef)]

    def named_by(self, node: ast.expr) -> list[ast.ClassDef]:
        """The project's classes that an expression can stand for."""
        return [value.node for value in self._project.infer(node) if isinstance(value, Class)]

    def _lineage(self, cls: ast.ClassDef) -> tuple[list[ast.ClassDef], set[str]]:
        if cls not in self._lineages:
            order, external = self._lineages[cls] = [cls], set()
            for base in cls.bases:
                for value in self._project.inference.with_full_budget(base):
                    if isinstance(value, Class) and value.node is not cls:
                        inherited, outside = self._lineage(value.node)
                        order[:] = [*(known for known in order if known not in inherited), *inherited]
                        external |= outside
                    elif isinstance(value, External):
                        external.add(value.name)
        return self._lineages[cls]

    def mro(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """A class and its bases in the project, nearest first."""
        return self._lineage(cls)[0]

    def external_bases(self, cls: ast.ClassDef) -> set[str]:
        return self._lineage(cls)[1]

    def descendants(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        if not self._descendants:
            self._descendants = {node: [] for node in self.all}  # set first: a computed base may recurse
            for node in self.all:
                for base in self.mro(node)[1:]:
                    self._descendants.setdefault(base, []).append(node)
        return self._descendants.get(cls, [])

    def family(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """A class, its subclasses, and the bases of all those: the classes whose methods share a `self`."""
        if cls not in self._families:
            subclasses = (cls, *self.descendants(cls))
            self._families[cls] = list(dict.fromkeys(base for node in subclasses for base in self.mro(node)))
        return self._families[cls]

    def is_module(self, cls: ast.ClassDef) -> bool:
        """Whether a class is an nn.Module."""
        return any(map(_is_module_base, self.external_bases(cls)))

    def module_around(self, node: ast.AST) -> ast.ClassDef | None:
        """The nn.Module class, or mixin of one, in one of whose methods a node stands."""
        cls = class_around(node)
        return cls if cls in self.modules else None

    def is_script_module(self, cls: ast.ClassDef) -> bool:
        return any(base.endswith("ScriptModule") for base in self.external_bases(cls))

    def is_autograd_function(self, cls: ast.ClassDef) -> bool:
        return "torch.autograd.Function" in self.external_bases(cls)

    @cached_property
    def modules(self) -> Collection[ast.ClassDef]:
        """The nn.Module classes of the project, with the mixins that they are built from."""
        return dict.fromkeys(base for cls in self.all if self.is_module(cls) for base in self.mro(cls)).keys()

    def is_layer(self, value: Value) -> bool:
        """Whether a value is an nn.Module object."""
        if isinstance(value, Made):
            return torch_api.is_layer(value.name)
        return isinstance(value, Instance) and self.is_module(value.cls)

    def is_wrapper(self, value: Value) -> bool:
        """Whether a value is a DataParallel or DistributedDataParallel object."""
        if isinstance(value, Made):
            return value.name in torch_api.WRAPPERS
        return isinstance(value, Instance) and not torch_api.WRAPPERS.isdisjoint(
            self.external_bases(value.cls)
        )

    def members(self, cls: ast.ClassDef, name: str, skip_own: bool = False) -> list[scopes.Binding]:
        """The definitions of a method or class variable, from the nearest class that has any."""
        for owner in self.mro(cls)[skip_own:]:
            if found := scopes.bindings_by_scope(module_of(owner), name).get(owner):
                return found
        return []

    def methods(self, cls: ast.ClassDef, name: str) -> list[Def]:
        return [member for member in self.members(cls, name) if isinstance(member, Def)]

    def call_methods(self, cls: ast.ClassDef) -> list[Def]:
        """What runs when an instance is called."""
        return self.methods(cls, "__call__") or self.methods(cls, "forward")

    def accesses(self, cls: ast.ClassDef, name: str | None = None) -> list[ast.Attribute]:
        """Each `self.name` in the body of a class, without its bases and subclasses."""
        return self._accesses(cls).get(name, [])

    def family_accesses(self, cls: ast.ClassDef, name: str) -> list[ast.Attribute]:
        """Each `self.name` in the classes that can share a `self` with this one."""
        return [node for owner in self.family(cls) for node in self.accesses(owner, name)]

    def stores(self, classes: list[ast.ClassDef], name: str) -> list[ast.Attribute]:
        """Each `self.name = ...` in these classes."""
        accesses = self._accesses
        return [
            node for cls in classes for node in accesses(cls).get(name, ()) if type(node.ctx) is ast.Store
        ]

    def lasting_stores(self, classes: list[ast.ClassDef], name: str) -> list[ast.Attribute]:
        """The `stores` that are not overwritten later in the same function."""
        by_function: dict[ast.AST | None, list[ast.Attribute]] = {}
        for store in self.stores(classes, name):
            by_function.setdefault(function_of(store), []).append(store)
        lasting: list[ast.Attribute] = []
        for function, stores in by_function.items():
            lasting += (
                stores if len(stores) == 1 else sorted(scopes.reaching(None, stores, function)[0], key=start)
            )
        return lasting

    def registrations(self, classes: list[ast.ClassDef], *methods: str) -> list[ast.Call]:
        """The calls of `self.register_buffer` and its like in these classes."""
        tables = map(self._accesses, classes)
        calls = [parent(node) for table in tables for name in methods for node in table.get(name, ())]
        return [call for call in calls if isinstance(call, ast.Call)]


@cache
def _is_module_base(name: str) -> bool:
    return torch_api.is_layer(name) or name.endswith(_OTHER_MODULE_BASES)


def _accesses(cls: ast.ClassDef) -> dict[str | None, list[ast.Attribute]]:
    """Each `self.name` by its name, and all of them under None."""
    memo = module_of(cls).memo
    by_name: dict[str | None, list[ast.Attribute]] = memo.setdefault(("accesses", cls), {})
    if not by_name:
        every = by_name[None] = []
        for method in cls.body:
            if isinstance(method, Def) and (instance := self_name(method)):
                for node in within(method, ast.Attribute):
                    if isinstance(owner := node.value, ast.Name) and owner.id == instance:
                        by_name.setdefault(node.attr, []).append(node)
                        every.append(node)
    return by_name

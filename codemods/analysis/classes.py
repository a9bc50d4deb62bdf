"""The class hierarchy across files, and where each attribute is set."""

from __future__ import annotations

import ast
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

from codemods.analysis import scopes, torch_api
from codemods.analysis.syntax import Def, ancestors, decorated, function_of, module_of, parent, start, within
from codemods.analysis.values import Class, External, Instance, Made, Value

if TYPE_CHECKING:
    from codemods.analysis.project import Project

_OTHER_MODULE_BASES = ("ScriptModule", "LightningModule", "PreTrainedModel", "MessagePassing")


def class_of(function: ast.AST | None) -> ast.ClassDef | None:
    """The class that a function is a method of."""
    owner = parent(function) if isinstance(function, Def) else None
    return owner if isinstance(owner, ast.ClassDef) else None


def method_around(node: ast.AST) -> Def | None:
    """The method that a node stands in, at any depth of nested functions."""
    return next((outer for outer in ancestors(node) if isinstance(outer, Def) and class_of(outer)), None)


def self_name(method: Def | None) -> str | None:
    """What a method calls its instance."""
    if method is None or decorated(method, "staticmethod", "classmethod"):
        return None
    return next((parameter.arg for parameter in scopes.parameters(method)), None)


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

    def _lineage(self, cls: ast.ClassDef) -> tuple[list[ast.ClassDef], set[str]]:
        if cls not in self._lineages:
            order, external = self._lineages[cls] = [cls], set()
            for base in cls.bases:
                for value in self._project.inference.afresh(base):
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
            everything = [node for module in self._project.modules for node in module.nodes(ast.ClassDef)]
            pairs = [(base, node) for node in everything for base in self.mro(node)[1:]]
            self._descendants = {node: [] for node in everything}
            for base, node in pairs:
                self._descendants.setdefault(base, []).append(node)
        return self._descendants.get(cls, [])

    def family(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """Every class whose methods can share a `self` with the methods of this one."""
        if cls not in self._families:
            heirs = (cls, *self.descendants(cls))
            self._families[cls] = list(dict.fromkeys(base for node in heirs for base in self.mro(node)))
        return self._families[cls]

    def is_module(self, cls: ast.ClassDef) -> bool:
        """Whether a class is an nn.Module."""
        bases = self.external_bases(cls)
        return any(torch_api.is_layer(base) or base.endswith(_OTHER_MODULE_BASES) for base in bases)

    def is_autograd_function(self, cls: ast.ClassDef) -> bool:
        return "torch.autograd.Function" in self.external_bases(cls)

    @cached_property
    def modules(self) -> Collection[ast.ClassDef]:
        """The nn.Module classes of the project, with the mixins that they are built from."""
        found = (node for module in self._project.modules for node in module.nodes(ast.ClassDef))
        return dict.fromkeys(base for node in found if self.is_module(node) for base in self.mro(node)).keys()

    def is_layer(self, value: Value) -> bool:
        """Whether a value is an nn.Module object."""
        if isinstance(value, Made):
            return torch_api.is_layer(value.name)
        return isinstance(value, Instance) and self.is_module(value.cls)

    def is_wrapper(self, value: Value) -> bool:
        """Whether a value is a DataParallel or DistributedDataParallel object."""
        if isinstance(value, Made):
            return value.name in torch_api.WRAPPERS
        return isinstance(value, Instance) and bool(self.external_bases(value.cls) & torch_api.WRAPPERS)

    def members(self, cls: ast.ClassDef, name: str, skip_own: bool = False) -> list[scopes.Binding]:
        """The definition of a method or class variable that `cls` sees."""
        for owner in self.mro(cls)[skip_own:]:
            if found := scopes.bindings_by_scope(module_of(owner), name).get(owner):
                return found
        return []

    def methods(self, cls: ast.ClassDef, name: str) -> list[Def]:
        return [member for member in self.members(cls, name) if isinstance(member, Def)]

    def accesses(self, cls: ast.ClassDef, name: str | None = None) -> list[ast.Attribute]:
        """Each `self.name` in the body of this very class."""
        module = module_of(cls)
        if ("accesses", cls) not in module.memo:
            by_name: dict[str | None, list[ast.Attribute]] = {None: []}
            for method in cls.body:
                if isinstance(method, Def) and (instance := self_name(method)):
                    for node in within(method, ast.Attribute):
                        if isinstance(node.value, ast.Name) and node.value.id == instance:
                            by_name.setdefault(node.attr, []).append(node)
                            by_name[None].append(node)
            module.memo["accesses", cls] = by_name
        found: list[ast.Attribute] = module.memo["accesses", cls].get(name, [])
        return found

    def stores(self, classes: list[ast.ClassDef], name: str) -> list[ast.Attribute]:
        """Each `self.name = ...` in these classes."""
        return [
            node for cls in classes for node in self.accesses(cls, name) if isinstance(node.ctx, ast.Store)
        ]

    def lasting_stores(self, classes: list[ast.ClassDef], name: str) -> list[ast.Attribute]:
        """The stores that their function does not overwrite before it ends."""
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
        calls = (parent(node) for cls in classes for name in methods for node in self.accesses(cls, name))
        return [call for call in calls if isinstance(call, ast.Call)]

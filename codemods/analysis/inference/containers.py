"""Infers what lists, tuples and dicts hold.

layers = [nn.ReLU()]
layers.append(nn.Linear(4, 2))
"""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import class_around, own_attribute
from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.values import (
    ANYTHING,
    NOTHING,
    NUMBER,
    Container,
    External,
    Made,
    Plain,
    Row,
    Stream,
    Tensor,
    Value,
    Values,
    one,
)
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import arguments, call_of, is_load, parent, string, targets_of

if TYPE_CHECKING:
    from codemods.analysis.inference.project import Project

_COLLECTIONS = Container | Stream | Row
_ADD_ONE = ("append", "appendleft", "insert", "add", "setdefault", "add_module")
_ADD_MANY = ("extend", "update")
_REMOVE = ("pop", "popleft", "popitem", "remove", "clear", "sort", "reverse")
# Per query. Collections that extend each other have exponentially many paths.
_MAX_VISITS = 500


def mutation(use: ast.expr) -> ast.AST | None:
    """The call, item assignment or `+=` that changes this container, or one nested in it."""
    outer = parent(use)
    if isinstance(outer, ast.Subscript) and outer.value is use:
        return mutation(outer) if is_load(outer) else outer
    if isinstance(outer, ast.Attribute) and outer.attr in (*_ADD_ONE, *_ADD_MANY, *_REMOVE):
        return call_of(outer)
    return outer if isinstance(outer, ast.AugAssign) and outer.target is use else None


class Containers:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._open: set[ast.expr] = set()
        self._visits = 0
        self._references: dict[ast.expr, list[ast.expr]] = {}

    def references(self, value: ast.expr) -> list[ast.expr]:
        """An expression, and the reads of the variables and `self` attributes that it is assigned to."""
        if value not in self._references:
            self._references[value] = list(reachable([value], self._next_references))
        return self._references[value]

    def _next_references(self, node: ast.expr) -> list[ast.expr]:
        is_extended = isinstance(outer := parent(node), ast.AugAssign) and outer.target is node
        return [read for it in ([node] if is_extended else targets_of(node)) for read in self.reads(it)]

    def reads(self, target: ast.AST) -> list[ast.expr]:
        """The reads of a parameter, or of the variable or `self` attribute that an assignment stores to."""
        if isinstance(target, ast.Name | ast.arg):
            return list(scopes.uses(target))
        if (name := own_attribute(target)) and (cls := class_around(target)):
            accesses = self._project.classes.family_accesses(cls, name)
            return [node for node in accesses if is_load(node) or isinstance(parent(node), ast.AugAssign)]
        return []

    def contents(self, maker: ast.expr) -> tuple[list[ast.expr], list[ast.expr]]:
        """The expressions that a container is filled with: single items, and collections of items."""
        single, several = _initial_contents(maker)
        if isinstance(maker, ast.Call) and Container("record", maker) in self._project.infer(maker):
            single, several = arguments(maker), []
        for reference in self.references(maker):
            match mutation(reference):
                case ast.Call(func=ast.Attribute(attr=method), args=args, keywords=words):
                    if method in _ADD_ONE:
                        single += args[-1:]
                    elif method in _ADD_MANY:
                        several += args
                        single += [word.value for word in words]
                case ast.Subscript(ctx=ast.Store()) as target if not isinstance(
                    parent(target), ast.AugAssign
                ):
                    (several if isinstance(target.slice, ast.Slice) else single).append(target)
                case ast.AugAssign(value=value):
                    several.append(value)
        return single, several

    def _items(self, maker: ast.expr, is_mapping: bool) -> Values:
        if maker in self._open:
            return NOTHING
        self._visits = self._visits + 1 if self._open else 0
        if self._visits > _MAX_VISITS:
            return ANYTHING
        self._open.add(maker)
        try:
            single, several = self.contents(maker)
            found = self._project.inference.union(single)
            for source in self._project.inference.union(several):
                if isinstance(source, Plain) and source.kind == "number":  # [x] * 3
                    continue
                if is_mapping and not (isinstance(source, Container) and source.kind == "dict"):
                    found |= self.item(self.iterate(one(source)), 1)  # pairs of key and value
                else:
                    found |= self.item(one(source), None) if is_mapping else self.iterate(one(source))
            return found
        finally:
            self._open.discard(maker)

    def item(self, collections: Values, index: int | str | None) -> Values:
        """The values of `collection[index]`. With None for the index, any item; for a dict, any value."""
        return NOTHING.union(*(self._item(collection, index) for collection in collections))

    def _item(self, collection: Value, index: int | str | None) -> Values:
        match collection:
            case Container("tuple", ast.Tuple(elts=items)) if isinstance(index, int) and _has(items, index):
                return self._project.infer(items[index])
            case Container(kind, maker):
                return self._items(maker, kind == "dict")
            case Made(name, call) if name in torch_api.LAYER_CONTAINERS | torch_api.PARAMETER_CONTAINERS:
                return self._items(call, name.endswith("Dict")) or ANYTHING
            case Row(columns) if isinstance(index, int) and -len(columns) <= index < len(columns):
                return columns[index]
            case Row(columns):
                return NOTHING.union(*columns)
            case Stream(items):
                return items
            case Tensor(role=role):
                shape: Literal["scalar", "unknown"] = "scalar" if collection.is_vector else "unknown"
                return one(
                    Tensor(shape, "constant" if role == "constant" else "trainable", collection.on_host)
                )
            case Plain("none"):
                return NOTHING
            case Plain("array"):
                return one(collection)
            case External(name) if name.startswith("torchvision.models."):
                return one(collection)
        return ANYTHING

    def iterate(self, collections: Values) -> Values:
        """The values that a `for` loop over these collections yields."""
        mappings = frozenset(
            value for value in collections if isinstance(value, Container) and value.kind == "dict"
        )
        return self.item(collections - mappings, None) | (ANYTHING if mappings else NOTHING)

    def subscript(self, node: ast.Subscript) -> Values:
        owners = self._project.infer(node.value)
        vectors = frozenset(value for value in owners if isinstance(value, Tensor) and value.is_vector)
        if isinstance(node.slice, ast.Slice):
            tensors = frozenset(value for value in owners if isinstance(value, Tensor)) - vectors
            return (owners - tensors) | self.item(tensors, None)
        if vectors and self._project.infer(node.slice) != one(NUMBER):
            owners = (owners - vectors) | {replace(vector, is_vector=False) for vector in vectors}
        match node.slice:
            case ast.Constant(value=int(index)):
                return self.item(owners, index)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(index))):
                return self.item(owners, -index)
        return self.item(owners, string(node.slice))

    def leaves(self, values: Values) -> Values:
        """The values themselves or, for collections, what they hold at any depth."""
        found = reachable(values, lambda it: self._item(it, None) if isinstance(it, _COLLECTIONS) else ())
        return frozenset(it for it in found if not isinstance(it, _COLLECTIONS))


def _has(items: list[ast.expr], index: int) -> bool:
    return -len(items) <= index < len(items) and not any(isinstance(item, ast.Starred) for item in items)


def _initial_contents(maker: ast.expr) -> tuple[list[ast.expr], list[ast.expr]]:
    match maker:
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return _split_starred(items)
        case (
            ast.ListComp(elt=item)
            | ast.SetComp(elt=item)
            | ast.GeneratorExp(elt=item)
            | ast.DictComp(value=item)
        ):
            return [item], []
        case ast.Dict(keys=keys, values=values):
            pairs = list(zip(keys, values, strict=True))
            return [value for key, value in pairs if key], [value for key, value in pairs if not key]
        case ast.BinOp(left=left, right=right, op=op):
            sides = [left, right]
            if isinstance(op, ast.Mult):
                sides = [side for side in sides if isinstance(side, ast.List | ast.Tuple)] or sides
            return [], sides
        case ast.Call(func=function, args=args, keywords=words):
            name = ast.unparse(function)
            if name.endswith("Sequential"):
                return _split_starred(args)
            named = [word.value for word in words if word.arg and "dict" in name.lower()]
            return named, args[name.endswith("defaultdict") :][:1]
    return [], []


def _split_starred(items: list[ast.expr]) -> tuple[list[ast.expr], list[ast.expr]]:
    starred = [item.value for item in items if isinstance(item, ast.Starred)]
    return [item for item in items if not isinstance(item, ast.Starred)], starred

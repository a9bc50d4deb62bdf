"""Follows a value back to the expressions that made it, through variables, tuples, dicts and records.

outputs = {"loss": loss}, hidden
result, _ = outputs    # `result["loss"]` is `outputs` at the path (0, "loss"), and so is `loss`
"""

import ast
from collections.abc import Callable, Iterable

from codemods.analysis.inference.classes import is_self
from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.project import Project
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    argument,
    assigned_value,
    last_name,
    parent,
    string,
    text,
    within,
)

Path = tuple[int | str, ...]
"""The indices, keys and fields that select a nested item, from the outside in."""
Part = tuple[ast.AST, Path]
ANY = "*"
"""In a path, any item."""
_MAX_PARTS = 300
_MAX_PATH = 6


def trace(starts: Iterable[Part], step: Callable[[ast.AST, Path], Iterable[Part]]) -> dict[Part, Part | None]:
    """Every part that the steps reach, the nearest first, each with the one that led to it."""
    return reachable(starts, lambda part: step(*part) if len(part[1]) < _MAX_PATH else (), _MAX_PARTS)


def taken_from(project: Project, node: ast.AST, path: Path) -> list[Part]:
    """One step back along the same value. Empty where it is computed or comes from a call."""
    match node:
        case ast.Name(ctx=ast.Load()):
            return [(binding, path) for binding in scopes.bindings(node)]
        case ast.Name() | ast.Tuple(ctx=ast.Store()) | ast.List(ctx=ast.Store()):
            return [*_assigned(node, path), *_filled(node, path)]
        case ast.IfExp(body=first, orelse=second):
            return [(first, path), (second, path)]
        case ast.Subscript(value=whole, slice=ast.Constant(value=int() | str() as key)):
            return [(whole, (key, *path))]
        case ast.Attribute(value=whole, attr=field) if not is_self(whole):
            return [(whole, (field, *path))]
    return [(item, path[1:]) for item in _items(project, node, path[0])] if path else []


def results(project: Project, node: ast.AST, path: Path) -> list[Part]:
    """What the project's functions return to a call."""
    return [(it, path) for it in project.calls.results(node)] if isinstance(node, ast.Call) else []


def makers(project: Project, starts: Iterable[Part]) -> list[Part]:
    """The expressions that make a value: where repeated `taken_from` and `results` end."""

    def step(node: ast.AST, path: Path) -> list[Part]:
        return taken_from(project, node, path) or results(project, node, path)

    return [part for part in trace(starts, step) if not step(*part) and not _is_empty_dict(*part)]


def _is_empty_dict(node: ast.AST, path: Path) -> bool:
    """Whether an item is taken from a dict that is made empty and filled later."""
    return (
        bool(path)
        and isinstance(node, ast.Dict | ast.Call)
        and text(node).endswith(("{}", "dict()", "Dict()"))
    )


def fields(cls: ast.ClassDef) -> list[ast.AnnAssign]:
    """The fields of a dataclass or a named tuple."""
    return [it for it in cls.body if isinstance(it, ast.AnnAssign) and isinstance(it.target, ast.Name)]


def _assigned(target: ast.expr, path: Path) -> list[Part]:
    if value := assigned_value(target):
        return [(value, path)]
    match outer := parent(target):
        case ast.Tuple(elts=targets) | ast.List(elts=targets):
            position = targets.index(target)
            is_counted = not any(isinstance(other, ast.Starred) for other in targets[:position])
            return [(outer, (position, *path))] if is_counted else []
        case ast.For(iter=source) | ast.comprehension(iter=source):
            if isinstance(source, ast.Call) and isinstance(source.func, ast.Attribute):
                if source.func.attr == "values":
                    return [(source.func.value, (ANY, *path))]
                if source.func.attr == "items" and path[:1] == (1,):
                    return [(source.func.value, (ANY, *path[1:]))]
    return []


def _filled(variable: ast.expr, path: Path) -> list[Part]:
    """The values that are stored in a variable's items, as by `outputs["loss"] = ...`."""
    if not path or not isinstance(variable, ast.Name):
        return []
    slots = (slot for slot in map(parent, scopes.uses(variable)) if isinstance(slot, ast.Subscript))
    chosen = (
        slot for slot in slots if isinstance(slot.ctx, ast.Store) and path[0] in (ANY, string(slot.slice))
    )
    return [(value, path[1:]) for value in map(assigned_value, chosen) if value]


def _items(project: Project, whole: ast.AST, key: int | str) -> list[ast.expr]:
    match whole:
        case ast.Tuple(elts=items) | ast.List(elts=items) if not within(whole, ast.Starred):
            return items if key == ANY else items[key : key + 1] if isinstance(key, int) else []
        case ast.BinOp(op=ast.Add(), left=ast.Tuple() | ast.List() as first) if key != ANY:
            return _items(project, first, key)
        case ast.Dict(keys=keys, values=values):
            return [value for name, value in zip(keys, values, strict=True) if key in (ANY, string(name))]
        case ast.Call(func=maker, keywords=words) if last_name(maker) in ("dict", "OrderedDict"):
            return [word.value for word in words if word.arg and key in (ANY, word.arg)]
        case ast.Call(func=maker) if last_name(maker)[:1].isupper():
            for cls in project.classes.named_by(maker):
                names = [last_name(field.target) for field in fields(cls)]
                chosen = ((at, name) for at, name in enumerate(names) if key in (ANY, at, name))
                return [value for at, name in chosen if (value := argument(whole, at, name))]
    return []

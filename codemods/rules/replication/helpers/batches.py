"""Traces the arguments of a wrapper back through a DataLoader to its dataset or `collate_fn`."""

import ast
from collections.abc import Iterator
from functools import partial

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.unpacking import Part, Path, results, taken_from, trace
from codemods.analysis.inference.values import (
    Class,
    Container,
    Function,
    Instance,
    Made,
    Plain,
    Value,
    Values,
)
from codemods.analysis.pytorch.scattering import Scattering
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import argument, last_name, parent, returned

DATA_LOADER = "torch.utils.data.DataLoader"


def scattered_arguments(project: Project) -> list[tuple[ast.Call, ast.expr, ast.arg]]:
    """Each argument that a wrapper scatters along dimension 0, with its call and `forward`'s parameter."""
    found = []
    for call, split in project.fact(Scattering).calls.items():
        for forward in split.forwards if split.is_along_rows else ():
            places = [
                *enumerate(scopes.parameters(forward)[1:]),
                *((None, it) for it in forward.args.kwonlyargs),
            ]
            found += [(call, node, it) for at, it in places if (node := argument(call, at, it.arg))]
    return found


def values_of(project: Project, node: ast.expr) -> tuple[Values, bool]:
    """What an argument can hold, and whether it comes from a DataLoader."""
    found, is_loaded = set(project.infer(node)), False
    for variable, path in trace([(node, ())], partial(_step, project)):
        for loader, rest in loaders_behind(project, variable, path):
            found.update(_collated(project, loader, rest))
            is_loaded = True
    return frozenset(found), is_loaded


def loaders_behind(project: Project, variable: ast.AST, path: Path = ()) -> Iterator[tuple[ast.Call, Path]]:
    """The loaders that a loop's variable takes its batches from."""
    if isinstance(loop := parent(variable), ast.For) and loop.target is variable:
        source = loop.iter
        while (
            isinstance(source, ast.Call) and last_name(source.func) in ("enumerate", "tqdm") and source.args
        ):
            path, source = path[last_name(source.func) == "enumerate" :], source.args[0]
        for value in project.infer(source):
            if isinstance(value, Made) and value.name == DATA_LOADER:
                yield value.call, path


def _step(project: Project, node: ast.AST, path: Path) -> list[Part]:
    match node:
        case ast.Call(func=ast.Attribute(attr="to" | "cuda", value=value)):
            return [(value, path)]
        case ast.arg():
            return [(it, path) for it in project.calls.passed_to(node)[0]]
    return taken_from(project, node, path)


def _collated(project: Project, loader: ast.Call, path: Path) -> Iterator[Value]:
    """What a loader yields at `path` in a batch. The default `collate_fn` turns strings into a list."""
    collate, dataset = argument(loader, 6, "collate_fn"), argument(loader, 0, "dataset")
    source = collate or dataset
    for value in project.infer(source) if source else ():
        if isinstance(value, Class) and collate and not path:
            yield Instance(value.node)
        bodies = [value.node] if isinstance(value, Function) else []
        if isinstance(value, Instance):
            bodies += project.classes.methods(value.cls, "__call__" if collate else "__getitem__")
        starts = [(result, path) for body in bodies for result in returned(body)]
        parts = trace(starts, lambda it, rest: taken_from(project, it, rest) or results(project, it, rest))
        items = project.inference.union(node for node, rest in parts if not rest)
        if collate:
            yield from items
        elif any(isinstance(item, Plain) and item.kind == "string" for item in items):
            yield Container("list", loader)

"""Data loaders whose batches can be loaded once for all ranks, and those that every rank still runs."""

import ast
from collections.abc import Iterator

from codemods.analysis.project import Project
from codemods.analysis.syntax import (
    argument,
    call_of,
    is_constant,
    is_spread,
    module_of,
    parent,
)
from codemods.analysis.values import UNKNOWN, External, Instance, Values, one
from codemods.rules.ddp.changes import Change, renamed

_NAMES = ("torch.utils.data.DataLoader", "torch.utils.data.dataloader.DataLoader")


def _loaders(project: Project) -> list[ast.expr]:
    """Where torch's loader is called or derived from."""
    uses = list(project.references_to(*_NAMES))
    if any(_is_compared(node) for node in uses):  # a subclass would fail `type(loader) is DataLoader`
        return []
    made = (node for node in uses if call_of(node) or isinstance(parent(node), ast.ClassDef))
    return [node for node in made if project.infer(node) <= set(map(External, _NAMES))]


def _is_compared(node: ast.expr) -> bool:
    outer = parent(node)
    return _is_compared(outer) if isinstance(outer, ast.Tuple | ast.List) else isinstance(outer, ast.Compare)


def _can_be_shared(project: Project, node: ast.expr) -> bool:
    """The helper decides again at run time, so a guess too many costs only an edit."""
    if not (call := call_of(node)):
        return True
    classes = [value.cls for value in datasets(project, call) if isinstance(value, Instance)]
    bases = (project.classes.external_bases(cls) for cls in classes)
    if classes and all(any(name.endswith(".IterableDataset") for name in names) for names in bases):
        return False
    if workers := argument(call, 5, "num_workers"):
        return not is_constant(workers, 0)
    return is_spread(call)


def datasets(project: Project, loader: ast.Call) -> Values:
    dataset = argument(loader, 0, "dataset")
    return project.infer(dataset) if dataset else one(UNKNOWN)


def loader_changes(project: Project) -> list[Change]:
    shared = (node for node in project.fact(_loaders) if _can_be_shared(project, node))
    return [renamed(node, "DataLoader", "every rank would load every sample") for node in shared]


def unshared_loaders(project: Project) -> list[ast.expr]:
    return [node for node in project.fact(_loaders) if not _can_be_shared(project, node)]


def loading_note(loaders: Iterator[ast.expr]) -> str:
    places = ", ".join(dict.fromkeys(f"{module_of(node).path}:{node.lineno}" for node in loaders))
    reason = "only a loader with workers and an indexed dataset is shared"
    return places and f" Every rank will load every sample at {places}: {reason}."

"""Replaces a DataLoader with one that loads each batch once for all ranks, where that is possible.

DataLoader(dataset, num_workers=4)
"""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import External
from codemods.analysis.source.syntax import (
    argument,
    call_of,
    is_constant,
    is_spread,
    location,
    module_of,
    parent,
    text,
)
from codemods.rules.ddp.edits.changes import Change, renamed
from codemods.rules.ddp.edits.threads import thread_functions
from codemods.rules.ddp.loops.datasets import has_own_batches
from codemods.rules.ddp.loops.plans import Plan, reached_iterations, shardable

_TAKES_BATCHES = re.compile(r"\bnext\(|for .* in .*(load|generator|iter|data)", re.I)
_NAMES = ("torch.utils.data.DataLoader", "torch.utils.data.dataloader.DataLoader")


def _loaders(project: Project) -> list[ast.expr]:
    """Where torch's loader is called or derived from."""
    uses = list(project.references_to(*_NAMES))
    if any(_is_compared(node) for node in uses):  # a subclass would fail `type(loader) is DataLoader`
        return []
    if uses and _is_read_by_a_thread(project):
        return []
    made = (node for node in uses if call_of(node) or isinstance(parent(node), ast.ClassDef))
    return [node for node in made if project.infer(node) <= set(map(External, _NAMES))]


def _is_compared(node: ast.expr) -> bool:
    outer = parent(node)
    return _is_compared(outer) if isinstance(outer, ast.Tuple | ast.List) else isinstance(outer, ast.Compare)


def _can_be_shared(project: Project, node: ast.expr) -> bool:
    """Whether a loader may have workers. The helper checks again at run time, so a wrong yes is safe."""
    if not (call := call_of(node)):
        return True
    if workers := argument(call, 5, "num_workers"):
        return not is_constant(workers, 0)
    return is_spread(call)


def _is_always_sharded(project: Project, node: ast.expr) -> bool:
    """Whether every loop that may read this loader takes chunks of its batches, or is about to."""
    call, plans = call_of(node), project.fact(shardable)
    loops = [it for it in project.fact(reached_iterations) if call in it.makers or not it.makers or not call]
    are_sharded = (it.is_sharded or isinstance(plans.get(it), Plan) for it in loops)
    maker = call or parent(node)
    assert isinstance(maker, ast.Call | ast.ClassDef)
    may_collate = call is not None and is_spread(call) and "collate_fn" in module_of(call).text
    return bool(loops) and all(are_sharded) and not (may_collate or has_own_batches(project, maker))


def _is_read_by_a_thread(project: Project) -> bool:
    """Whether a thread may take batches. It runs at its own pace, so the ranks cannot share those."""
    runs = (it for module in project.modules for it in thread_functions(project, module))
    is_in_package = any("BackgroundGenerator" in module.text for module in project.modules)
    return is_in_package or any(_TAKES_BATCHES.search(text(function)) for function in runs)


def loader_changes(project: Project) -> list[Change]:
    shared = [node for node in project.fact(_loaders) if _can_be_shared(project, node)]
    shared = [node for node in shared if not _is_always_sharded(project, node)]
    return [renamed(node, "DataLoader", "every rank would load every sample") for node in shared]


def unshared_loaders(project: Project) -> list[ast.expr]:
    unshared = (node for node in project.fact(_loaders) if not _can_be_shared(project, node))
    return [node for node in unshared if not _is_always_sharded(project, node)]


def loading_note(loaders: Iterator[ast.expr]) -> str:
    places = ", ".join(dict.fromkeys(location(node) for node in loaders))
    reason = "only a loader with workers is shared"
    return places and f" Unless its loop is sharded, every rank loads every sample at {places}: {reason}."

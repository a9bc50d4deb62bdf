"""Code that runs in a loader's worker, a pool or a replica, where a rank cannot wait for the others.

def __getitem__(self, index): np.save(cache_path(index), features)
DataLoader(dataset, collate_fn=collate)
"""

import ast

from codemods.analysis.inference.classes import class_of
from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.source.syntax import (
    Def,
    call_of,
    call_taking,
    function_of,
    last_name,
    parent,
    text,
)

_DATASET_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")
_HANDOVERS = ("collate_fn", "worker_init_fn", "target", "loader", "transform")
_POOL_METHODS = ("map", "imap", "imap_unordered", "starmap", "apply_async", "submit", "delayed")


def runs_in_worker(project: Project, node: ast.AST, depth: int = 3) -> bool:
    """Whether a loader or a pool may run a node.

    A wrong yes is harmless: outside a worker, the helpers for workers act like the usual ones.
    """
    function = function_of(node)
    if not isinstance(function, Def):
        return function is not None and runs_in_worker(project, function, depth)
    if (cls := class_of(function)) and function.name in _DATASET_METHODS:
        is_data = any(word in name for name in _lineage(project, cls) for word in ("Data", "Transform"))
        is_callback = function.name == "__call__" and _is_handed_over(project, function, cls.name)
        return is_data or is_callback or function.name == "__getitem__"
    if _is_handed_over(project, function, function.name):
        return True
    if not depth or function.name == "__init__":
        return False
    return any(runs_in_worker(project, call, depth - 1) for call in project.calls.calls_of(function))


def _is_handed_over(project: Project, function: Def, name: str) -> bool:
    """Whether a loader or a pool gets a function, or the object whose class has this name."""
    for mention in project.calls.mentions(name):
        taker = call_taking(mention)
        made = taker if taker and last_name(taker.func) == "partial" else call_of(mention)
        for use in project.containers.references(made or mention):
            is_given = _is_pool_call(call_taking(use)) or getattr(parent(use), "arg", "") in _HANDOVERS
            if is_given and function in project.calls.functions(use):
                return True
    return False


def _is_pool_call(call: ast.Call | None) -> bool:
    """The built-in `map` runs its function in this process."""
    return call is not None and last_name(call.func) in _POOL_METHODS and text(call.func) != "map"


def writes_per_rank(project: Project, node: ast.AST) -> bool:
    """Whether each rank runs a node on its own samples, and so has its own files to write."""
    return runs_in_worker(project, node) or runs_on_replica(project, node)


def _lineage(project: Project, cls: ast.ClassDef) -> list[str]:
    return [*(base.name for base in project.classes.mro(cls)), *project.classes.external_bases(cls)]

"""Finds a project's own copy of Synchronized-BatchNorm-PyTorch, which `ddp.synchronized` can replace.

model = DataParallelWithCallback(model, device_ids=[0, 1])
patch_replication_callback(model)
"""

import ast

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import DATA_PARALLEL
from codemods.analysis.pytorch.wrappers import pickles_wrapper
from codemods.analysis.source.syntax import Def, ancestors, call_of, call_taking, last_name

SYNCHRONIZERS = ("DataParallelWithCallback", "patch_replication_callback")
_CALLED = {"super", "isinstance", "wraps", "replicate", "old_replicate", "execute_replication_callbacks"}


def unedited_synchronizers(project: Project) -> set[ast.AST]:
    """The definitions that only link the replicas' BatchNorm layers, and that the project only calls."""
    found: set[ast.AST] = set()
    for name in SYNCHRONIZERS:
        bodies = (module.tree.body for module in project.modules if "_replication_callbacks" in module.text)
        definitions = [it for body in bodies for it in body if getattr(it, "name", "") == name]
        inner = {node for it in definitions for node in ast.walk(it)}
        if all(_is_called(use) or use in inner for use in project.calls.mentions(name)):
            found.update(it for it in definitions if _only_links_replicas(project, it))
    return found if found and not pickles_wrapper(project) else set()  # a pickle must keep the class


def _is_called(use: ast.expr) -> bool:
    taker = call_taking(use)
    return bool(call_of(use)) or (taker is not None and last_name(taker.func) == "synchronized")


def _only_links_replicas(project: Project, definition: ast.stmt) -> bool:
    if isinstance(definition, ast.ClassDef):
        members = [it for it in definition.body if not isinstance(it, ast.Expr)]
        has_one_method = len(members) == 1 and isinstance(members[0], Def) and members[0].name == "replicate"
        if not has_one_method or [project.names(it) for it in definition.bases] != [{DATA_PARALLEL}]:
            return False
    called = {last_name(node.func) for node in ast.walk(definition) if isinstance(node, ast.Call)}
    return "execute_replication_callbacks" in called and called <= _CALLED


def is_replaced(project: Project, node: ast.AST) -> bool:
    """Whether this code is part of such a definition, and so never runs under torchrun."""
    return not project.fact(unedited_synchronizers).isdisjoint(ancestors(node))

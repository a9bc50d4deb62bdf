"""Finds forward hooks that store a layer's input or output."""

import ast

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import is_self
from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Callable,
    ancestors,
    arguments,
    assigned_value,
    inside,
    is_load,
    last_name,
    parent,
    within,
)


def keeps_features(project: Project, hook: Callable) -> bool:
    """Whether a hook stores its layer's input or output where other code reads it."""
    given = [it for it in scopes.parameters(hook) if not scopes.default_of(it)]
    seen = [use for parameter in given[-2:] for use in scopes.uses(parameter)]
    for use in seen:  # add the variables that are computed from them
        statement = next(it for it in ancestors(use) if isinstance(it, ast.stmt | ast.Lambda))
        targets = getattr(statement, "targets", ())
        seen += [
            it
            for target in targets
            if isinstance(target, ast.Name)
            for it in scopes.uses(target)
            if it not in seen and inside(it, hook)
        ]
    values = [use for use in seen if last_name(parent(use)) not in torch_api.METADATA]
    holders: list[ast.Name | ast.Attribute] = [*within(hook, ast.Name), *within(hook, ast.Attribute)]
    for holder in holders:
        change = mutation(holder) or (None if is_load(holder) else holder)
        stored = (
            arguments(change) if isinstance(change, ast.Call) else [assigned_value(change)] if change else []
        )
        if any(node and inside(use, node) for node in stored for use in values) and _is_read(
            project, holder, hook
        ):
            return True
    return False


def _is_read(project: Project, holder: ast.Name | ast.Attribute, hook: Callable) -> bool:
    if isinstance(holder, ast.Name):
        bindings = scopes.bindings(holder)
        if any(isinstance(it, ast.arg) and not inside(it, hook) for it in bindings):
            return True  # the code that created the hook passed it in, and can read it
        reads: list[ast.expr] = [
            it for name in bindings if isinstance(name, ast.Name) for it in scopes.uses(name)
        ]
    else:
        reads = [it for it in project.attributes(holder.attr) if is_load(it)]
        if not is_self(holder.value):  # stored on the layer, so each replica reads its own value
            reads = [it for it in reads if not runs_on_replica(project, it)]
    return any(not inside(it, hook) and (not mutation(it) or "pop" in last_name(parent(it))) for it in reads)

"""Whether gradients are recorded, and whether anything needs them."""

import ast

from codemods.analysis import scopes
from codemods.analysis.project import Project
from codemods.analysis.syntax import (
    ancestors,
    call_of,
    call_taking,
    function_of,
    last_name,
    parent,
    statement_of,
    within,
)

_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")
_CUTS = ("data", "detach", "item", "numpy", "tolist", "size", "shape")


def is_without_gradients(node: ast.AST) -> bool:
    """Whether a node stands under `torch.no_grad()` or its like, as a block or a decorator."""
    for outer in ancestors(node):
        managers = [item.context_expr for item in getattr(outer, "items", ())]
        for manager in (*managers, *getattr(outer, "decorator_list", ())):
            if last_name(manager.func if isinstance(manager, ast.Call) else manager) in _SWITCHES:
                return True
    return False


def _differentiates(call: ast.Call) -> bool:
    return last_name(call.func) in ("backward", "grad")


def runs_backward(project: Project, function: ast.AST) -> bool:
    bodies = project.calls.reach([function])
    return any(_differentiates(call) for body in bodies for call in within(body, ast.Call))


def reaches_backward(project: Project, value: ast.expr) -> bool:
    """Whether something that is computed from a value is differentiated, as far as variables show."""
    queue = [value]
    for node in queue:
        while isinstance(outer := parent(node), ast.expr | ast.keyword) and last_name(outer) not in _CUTS:
            call = call_of(node) or call_taking(node)
            if call and _differentiates(call):
                return True
            for parameter in project.calls.receivers(node, call) if call else ():
                queue += [use for use in scopes.uses(parameter) if use not in queue]
            node = outer if isinstance(outer, ast.expr) else call or node
        if last_name(parent(node)) not in _CUTS:
            queue += [read for read in _next_reads(project, statement_of(node)) if read not in queue]
    return False


def _next_reads(project: Project, statement: ast.stmt) -> list[ast.expr]:
    function = function_of(statement)
    if isinstance(statement, ast.Return) and function:
        return [call for call, _ in project.calls.callers(function)]
    if not isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
        return []
    stored = (node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store))
    return [read for node in stored if isinstance(node, ast.expr) for read in project.containers.reads(node)]

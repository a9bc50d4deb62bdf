"""Whether gradients are recorded, and whether a value is differentiated.

with torch.no_grad(): ...
total += loss; total.backward()    # `loss` reaches `backward`
"""

import ast

from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.project import Project
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    ancestors,
    call_of,
    call_taking,
    function_of,
    is_load,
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


def _is_cut(node: ast.AST) -> bool:
    """Whether an expression is detached from the graph, as `x.detach()` and `x.item()` are."""
    return last_name(node) in _CUTS or (isinstance(node, ast.Call) and last_name(node.func) == "len")


def runs_backward(project: Project, function: ast.AST) -> bool:
    bodies = project.calls.reach([function])
    return any(_differentiates(call) for body in bodies for call in within(body, ast.Call))


def reaches_backward(project: Project, value: ast.expr) -> bool:
    """Whether a value, or something computed from it, is passed to `backward` or `grad`."""
    queue = [value]
    for node in queue:
        while isinstance(outer := parent(node), ast.expr | ast.keyword) and not _is_cut(outer):
            call = call_of(node) or call_taking(node)
            if call and _differentiates(call):
                return True
            for parameter in project.calls.receivers(node, call) if call else ():
                queue += [use for use in scopes.uses(parameter) if use not in queue]
            node = outer if isinstance(outer, ast.expr) else call or node
        if not _is_cut(parent(node)):
            queue += [read for read in _next_reads(project, node) if read not in queue]
    return False


def _next_reads(project: Project, value: ast.expr) -> list[ast.expr]:
    """Where the value of a whole expression is read again."""
    outer, statement, function = parent(value), statement_of(value), function_of(value)
    targets: list[ast.AST] = [outer.target] if isinstance(outer, ast.For | ast.comprehension) else []
    if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
        targets.append(statement)
    found: list[ast.expr] = []
    for node in (node for target in targets for node in ast.walk(target)):
        if isinstance(node, ast.expr) and isinstance(getattr(node, "ctx", None), ast.Store):
            found += _collection_reads(project, node)
    if isinstance(statement, ast.Expr):
        found += filled_by(project, statement.value)
    if function and (isinstance(statement, ast.Return) or isinstance(value, ast.Yield | ast.YieldFrom)):
        found += project.calls.calls_of(function)
    return found


def filled_by(project: Project, call: ast.expr) -> list[ast.expr]:
    """The reads of the collection that a call such as `append` or `extend` adds to."""
    match call:
        case ast.Call(func=ast.Attribute(value=collection), args=[_, *_]) if mutation(collection) is call:
            return _collection_reads(project, collection)
    return []


def _collection_reads(project: Project, node: ast.expr) -> list[ast.expr]:
    """The reads of a variable or collection that is stored to. For a parameter, also the caller's."""
    while isinstance(node, ast.Subscript):
        node = node.value
    if not isinstance(node, ast.Name) or not is_load(node):
        return project.containers.reads(node)
    found: list[ast.expr] = []
    for binding in scopes.bindings(node):
        found += scopes.uses(binding) if isinstance(binding, ast.Name | ast.arg) else ()
        for passed in project.calls.passed_to(binding)[0] if isinstance(binding, ast.arg) else ():
            names = scopes.bindings(passed) if isinstance(passed, ast.Name) else [passed]
            found += [
                r for name in names if isinstance(name, ast.expr) for r in project.containers.reads(name)
            ]
    return found

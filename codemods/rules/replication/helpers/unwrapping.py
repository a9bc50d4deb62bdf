"""Tells whether a model is wrapped at some place in the code, and writes the edit that unwraps it."""

import ast
import re

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import NONE, Instance, Made
from codemods.analysis.pytorch.wrappers import wraps
from codemods.analysis.source import scopes
from codemods.analysis.source.count_comparisons import tested_count
from codemods.analysis.source.syntax import (
    ancestors,
    assigned_value,
    function_of,
    guards,
    inside,
    is_constant,
    last_name,
    same,
    within,
)
from codemods.editing.edits import Replace, Support, replace

_PARALLEL_OPTION = re.compile("multi|parallel|mgpu", re.IGNORECASE)


def may_be_wrapped(project: Project, model: ast.expr) -> bool:
    """Whether it may be a wrapper. Always false in a project that uses only DistributedDataParallel."""
    return bool(project.fact(wraps)) and any(map(project.classes.is_wrapper, project.infer(model)))


def is_always_wrapped(project: Project, model: ast.expr) -> bool:
    return may_be_wrapped(project, model) and all(
        map(project.classes.is_wrapper, project.infer(model) - {NONE})
    )


def is_wrapped_on_one_gpu(project: Project, model: ast.expr) -> bool:
    """Whether a model may be wrapped on a machine with a single GPU too."""
    made = (value.call for value in project.infer(model) if isinstance(value, Instance | Made))
    return is_always_wrapped(project, model) or any(
        call and call in project.fact(wraps) and not _needs_several_gpus(project, call) for call in made
    )


def _needs_several_gpus(project: Project, wrap: ast.Call) -> bool:
    def is_guarded(node: ast.AST) -> bool:
        return any(_means_several(project, test, holds) for test, holds in guards(node))

    function = function_of(wrap)
    callers = [call for call, _ in project.calls.callers(function)] if function else []
    return is_guarded(wrap) or (bool(callers) and all(map(is_guarded, callers)))


def _means_several(project: Project, test: ast.expr, holds: bool, depth: int = 3) -> bool:
    """Whether this outcome of a test implies several GPUs, by a count or by a flag such as `multi_gpu`."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _means_several(project, operand, not holds, depth)
        case ast.BoolOp(op=op, values=parts):
            combine = any if isinstance(op, ast.And) == holds else all
            return combine(_means_several(project, part, holds, depth) for part in parts)
        case ast.Compare(left=left, comparators=[right]):
            count, outcomes = tested_count(test)
            is_flag = any(is_constant(side, value) for side in (left, right) for value in (True, False))
            return count is not None and not is_flag and outcomes[1] != holds and holds in outcomes[2:]
        case ast.Name() | ast.Attribute() if depth:
            stores = scopes.bindings(test) if isinstance(test, ast.Name) else project.attributes(test.attr)
            values = [v for v in map(assigned_value, stores) if v and not isinstance(v, ast.Constant)]
            if values and all(_means_several(project, value, holds, depth - 1) for value in values):
                return True
    return holds and bool(_PARALLEL_OPTION.search(last_name(test)))


def is_handled(model: ast.expr) -> bool:
    """Whether a use is guarded by `isinstance` or `hasattr` on the model, or by a fitting `try`."""
    for outer in ancestors(model):
        if outer is function_of(model):
            break
        if isinstance(outer, ast.Try) and any(inside(model, statement) for statement in outer.body):
            caught = " ".join(map(ast.unparse, outer.handlers))
            if any(word in caught for word in ("module", "AttributeError", "load_state_dict")):
                return True
        if isinstance(outer, ast.If | ast.IfExp | ast.BoolOp):
            test = outer if isinstance(outer, ast.BoolOp) else outer.test
            calls = (
                call for call in within(test, ast.Call) if last_name(call.func) in ("hasattr", "isinstance")
            )
            if any(call.args and same(call.args[0], model) for call in calls):
                return True
    return False


def unwrapped(project: Project, model: ast.expr) -> Replace:
    """Writes `model.module` for a local variable that is always wrapped, and `ddp.unwrap(model)` otherwise.

    A parameter always gets `unwrap`, since the function may have callers outside the project.
    """
    is_local = isinstance(model, ast.Name) and all(isinstance(b, ast.Name) for b in scopes.bindings(model))
    if is_local and is_always_wrapped(project, model):
        return replace(model, model, ".module")
    return replace(model, Support("unwrap"), "(", model, ")")

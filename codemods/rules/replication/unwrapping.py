"""What the rules about wrappers share: whether a model is wrapped at some place, and how to get inside."""

import ast
import re

from codemods.analysis.project import Project
from codemods.analysis.syntax import ancestors, conditions, function_of, last_name, parent, same, within
from codemods.analysis.values import NONE
from codemods.editing.edits import Replace, Support, replace

_LOOKS_AT_WRAPPER = re.compile(
    r"isinstance|hasattr|type\(|parallel|gpu|device_count|distributed", re.IGNORECASE
)


def may_be_wrapped(project: Project, model: ast.expr) -> bool:
    return any(map(project.classes.is_wrapper, project.infer(model)))


def is_always_wrapped(project: Project, model: ast.expr) -> bool:
    return may_be_wrapped(project, model) and all(
        map(project.classes.is_wrapper, project.infer(model) - {NONE})
    )


def is_handled(model: ast.expr) -> bool:
    """Whether the code around a use tells a wrapped model from a bare one already."""
    if any(_LOOKS_AT_WRAPPER.search(ast.unparse(test)) and not holds for test, holds in conditions(model)):
        return True
    for outer in ancestors(model):
        if outer is function_of(model):
            break
        if isinstance(outer, ast.If | ast.IfExp | ast.Try) and _reaches_inside(outer, model):
            return True
        if isinstance(outer, ast.If | ast.IfExp | ast.BoolOp) and _asks_first(outer, model):
            return True
    return False


def _reaches_inside(branches: ast.AST, model: ast.expr) -> bool:
    """Whether another branch than the one with this use goes through `.module`."""
    own = conditions(model)
    members = (n for n in within(branches, ast.Attribute) if n.attr == "module" and same(n.value, model))
    return any(isinstance(branches, ast.Try) or _is_other_branch(conditions(node), own) for node in members)


def _is_other_branch(first: list[tuple[ast.expr, bool]], second: list[tuple[ast.expr, bool]]) -> bool:
    return any((test, not holds) in second for test, holds in first)


def _asks_first(branches: ast.If | ast.IfExp | ast.BoolOp, model: ast.expr) -> bool:
    test = branches if isinstance(branches, ast.BoolOp) else branches.test
    calls = (call for call in within(test, ast.Call) if last_name(call.func) in ("hasattr", "isinstance"))
    return any(call.args and same(call.args[0], model) for call in calls)


def unwrapped(project: Project, model: ast.expr) -> Replace:
    if is_always_wrapped(project, model) and isinstance(parent(model), ast.Attribute | ast.Subscript):
        return replace(model, model, ".module")
    return replace(model, Support("unwrap"), "(", model, ")")

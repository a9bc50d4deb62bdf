"""What the rules about wrappers share: whether a model is wrapped at some place, and how to get inside."""

import ast

from codemods.analysis import scopes
from codemods.analysis.project import Project
from codemods.analysis.syntax import ancestors, function_of, inside, last_name, same, within
from codemods.analysis.values import NONE
from codemods.analysis.wrapping import wraps
from codemods.editing.edits import Replace, Support, replace


def may_be_wrapped(project: Project, model: ast.expr) -> bool:
    """A project that uses only DistributedDataParallel is left alone."""
    return bool(project.fact(wraps)) and any(map(project.classes.is_wrapper, project.infer(model)))


def is_always_wrapped(project: Project, model: ast.expr) -> bool:
    return may_be_wrapped(project, model) and all(
        map(project.classes.is_wrapper, project.infer(model) - {NONE})
    )


def is_handled(model: ast.expr) -> bool:
    """Whether the code around a use asks what the model is, or is ready for it to fail."""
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
    """`.module` is plainer, but a function may have callers that the project does not show."""
    is_local = isinstance(model, ast.Name) and all(isinstance(b, ast.Name) for b in scopes.bindings(model))
    if is_local and is_always_wrapped(project, model):
        return replace(model, model, ".module")
    return replace(model, Support("unwrap"), "(", model, ")")

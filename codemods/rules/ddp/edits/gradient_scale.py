"""A custom `backward` that is not linear in its gradient.

Inside a model on stock DDP, gradients are larger by the number of ranks until DDP takes their mean.

def backward(ctx, gradient):
    return gradient.clamp(-1, 1)
"""

import ast
import re
from collections.abc import Iterator
from functools import partial

from codemods.analysis.inference.dataflow import follow
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import METADATA
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    assigned_value,
    call_of,
    call_taking,
    function_of,
    is_written,
    last_name,
    parent,
    root_of,
    same,
    targets_of,
    text,
    within,
)
from codemods.rules.ddp.blockers.backward_draws import functions_on_replicas

_NOT_LINEAR = re.compile(
    r"""(clamp\w*|clip\w*|sign|sgn|(\w*_|re)?norm(alize)?|round|floor|ceil|trunc|abs|(hard)?tanh|sigmoid|exp|log\w*|pow
    |square|r?sqrt|reciprocal|std|var|m(ax|in)imum|[gl][et]|\w*shrink|threshold|nan_to_num)_?""",
    re.VERBOSE,
)
_PASSES_ON = (
    ast.BinOp
    | ast.UnaryOp
    | ast.Subscript
    | ast.IfExp
    | ast.Tuple
    | ast.List
    | ast.ListComp
    | ast.GeneratorExp
)
_TAKES_ONLY_THE_TYPE = re.compile(r"\w+_like|new\w*|len")


def nonlinear_backwards(project: Project, module: Module) -> Iterator[ast.AST]:
    for cls in functions_on_replicas(project, module):
        for backward in project.classes.methods(cls, "backward"):
            given = [*scopes.parameters(backward)[1:], *filter(None, [backward.args.vararg])]
            uses = [use for parameter in given for use in scopes.uses(parameter)]
            gradients = follow(uses, partial(_computed_from, project))
            yield from (it for it in gradients if _is_used_nonlinearly(it, gradients))
            results = (it for result in within(backward, ast.Return) for it in within(result, ast.Name))
            if not uses and any(results):  # it returns what `forward` has worked out
                yield backward


def _computed_from(project: Project, node: ast.expr) -> Iterator[ast.expr]:
    outer, call = parent(node), call_taking(node)
    holders: list[ast.AST] = [*targets_of(node)]
    if isinstance(outer, ast.Attribute):
        if outer.attr not in METADATA and not _TAKES_ONLY_THE_TYPE.fullmatch(outer.attr):
            yield call_of(outer) or outer
    elif isinstance(outer, ast.For | ast.comprehension | ast.AugAssign):
        holders += [outer.target] if node is not outer.target else []
    elif isinstance(outer, _PASSES_ON):
        yield outer
    elif call and not re.fullmatch(rf"{_TAKES_ONLY_THE_TYPE.pattern}|\w+_as|to", last_name(call.func)):
        yield call
        holders += project.calls.receivers(node, call)
        if isinstance(call.func, ast.Attribute) and is_written(call.func.value):
            holders.append(call.func.value)
    for holder in (it for target in holders for it in getattr(target, "elts", [target])):
        is_edited = isinstance(holder, ast.expr) and (is_written(holder) or not isinstance(holder, ast.Name))
        for variable in [holder, *(scopes.bindings(root_of(holder)) if is_edited else ())]:
            if isinstance(variable, ast.Name | ast.arg) and function_of(variable):
                yield from scopes.uses(variable)


def _is_used_nonlinearly(node: ast.expr, gradients: list[ast.expr]) -> bool:
    match outer := parent(node):
        case ast.Compare(ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE(), *_]):
            return True
        case ast.BinOp(left=left, op=op, right=right) | ast.AugAssign(target=left, op=op, value=right):
            other = left if node is right else right
            if node is getattr(outer, "target", None) and not any(it in gradients for it in _values(node)):
                return False  # it holds a gradient only afterwards
            is_target = other is getattr(outer, "target", None)
            is_gradient = any(it in gradients for it in (_values(other) if is_target else [other]))
            if isinstance(op, ast.Add | ast.Sub):
                return not is_gradient and not any("zero" in text(it) for it in _values(other))
            if isinstance(op, ast.Mult | ast.MatMult):
                return is_gradient
            return node is right or not isinstance(op, ast.Div)
    call = call_of(outer) if isinstance(outer, ast.Attribute) else call_taking(node)
    return call is not None and bool(_NOT_LINEAR.fullmatch(last_name(call.func)))


def _values(node: ast.expr) -> list[ast.expr]:
    """What the variable of `x` or `x[i]` was assigned."""
    root = root_of(node)
    names = (it for it in within(function_of(node) or node, ast.Name) if same(it, root) and it is not root)
    return [*filter(None, map(assigned_value, names))]

import ast
from collections.abc import Iterator
from functools import cache

from codemods.analysis.inference.dataflow import assigned, follow
from codemods.analysis.inference.project import Project
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module, per_file
from codemods.analysis.source.syntax import (
    argument,
    call_taking,
    enclosing,
    last_name,
    parent,
    statement_of,
    targets_of,
    text,
)
from codemods.editing.edits import Splice, fix
from codemods.rules.base import Diagnosis, Example, Rule

_RETURN_INDICES = ("topk", "sort", "max", "min", "argmax", "argmin", "argsort", "nonzero", "multinomial")
_TAKE_FLOATS = ("loc", "mgrid", "ogrid", "r_", "c_")
_TAKE_SIZES = ("view", "narrow")
_TAKE_INDICES = ("index_select", "gather")
_KEEP_DTYPE = ("view", "unsqueeze", "squeeze", "expand", "expand_as", "flatten", "reshape", "cpu", "cuda")


def find(project: Project) -> Iterator[Diagnosis]:
    for module in project.modules:
        for division, use in _used_as_integers(module):
            first, last = module.span(division.left)[1], module.span(division.right)[0]
            between = module.text[first:last]
            message = f"`{text(division)}` gives a float, but line {use.lineno} needs an integer"
            if between.count("/") == 1:
                slash = first + between.index("/")
                yield Diagnosis(
                    division, f"{message}; the fix uses `//`", fix(Splice(module, slash, slash + 1, "//"))
                )
            else:
                yield Diagnosis(division, f"{message}; divide with `//`")


@per_file
def _used_as_integers(module: Module) -> list[tuple[ast.BinOp, ast.expr]]:
    """Each `/` whose result must be an integer, with the use that needs one."""

    @cache
    def is_read_as_index(name: str) -> bool:
        return any(_needs_integer(_outermost(read), is_tensor_index=True) for read in module.names[name])

    found = []
    for division in module.unordered(ast.BinOp):
        if type(division.op) is not ast.Div or _has_float(division):
            continue
        # Most divisions compute averages, so rule those out cheaply first.
        whole = _outermost(division)
        names = (target.id for target in targets_of(whole) if isinstance(target, ast.Name))
        if _needs_integer(whole, is_tensor_index=True) or any(map(is_read_as_index, names)):
            is_tensor_index = _comes_from_indices(division.left)
            uses = (it for it in follow([division], _next_uses) if _needs_integer(it, is_tensor_index))
            if use := next(uses, None):
                found.append((division, use))
    return found


def _has_float(division: ast.BinOp) -> bool:
    sides = division.left, division.right
    return any(isinstance(side, ast.Constant) and type(side.value) is not int for side in sides)


def _outermost(node: ast.expr) -> ast.expr:
    """The largest expression around a float that is still a float."""
    while later := _enclosing_float(node):
        node = later
    return node


def _enclosing_float(node: ast.expr) -> ast.expr | None:
    """The expression directly around a float, if that is a float too."""
    match outer := parent(node):
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult()) | ast.UnaryOp(op=ast.USub()):
            return outer
        case ast.Attribute(attr=method) if method in _KEEP_DTYPE:
            return call if isinstance(call := parent(outer), ast.Call) else None
        case ast.Subscript(value=whole) if whole is node:
            return outer
    return None


def _next_uses(node: ast.expr) -> list[ast.expr]:
    """The expressions that get this float next."""
    reads = (
        use for target in targets_of(node) if isinstance(target, ast.Name) for use in scopes.uses(target)
    )
    # Skip a variable with several assignments, since one of them may round it.
    return [
        *filter(None, [_enclosing_float(node)]),
        *(use for use in reads if len(scopes.bindings(use)) == 1),
    ]


def _needs_integer(node: ast.expr, is_tensor_index: bool) -> bool:
    """Whether an expression is used where only an integer works.

    `table[x]` counts only if `x` comes from tensor indices, since a dict can have floats as keys.
    """
    outer = parent(node)
    if isinstance(outer, ast.Slice):
        sliced = enclosing(outer, ast.Subscript)
        return sliced is not None and last_name(sliced.value) not in _TAKE_FLOATS
    if isinstance(outer, ast.Subscript):
        return is_tensor_index and outer.slice is node
    if isinstance(outer, ast.Tuple):
        return is_tensor_index and _needs_integer(outer, True) and isinstance(parent(outer), ast.Subscript)
    if (call := call_taking(node)) is None:
        return False
    if isinstance(call.func, ast.Name):
        return call.func.id == "range" and not scopes.bindings(call.func)
    method = last_name(call.func)
    is_index = node in (argument(call, None, "index"), *call.args[1:][-1:])
    return (method in _TAKE_SIZES and len(call.args) > 1) or (
        method in _TAKE_INDICES and is_index and is_tensor_index
    )


def _comes_from_indices(node: ast.expr) -> bool:
    """Whether a value comes from `topk`, `argmax` or similar, like the flat index in a beam search."""

    def earlier(node: ast.expr) -> list[ast.expr]:
        if isinstance(node, ast.Name):
            statements = map(statement_of, scopes.bindings(node))
            return assigned(node) or [it.value for it in statements if isinstance(it, ast.Assign)]
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            return [node.func.value] if node.func.attr in _KEEP_DTYPE else []
        return [node.value] if isinstance(node, ast.Subscript) else []

    calls = (it.func for it in follow([node], earlier) if isinstance(it, ast.Call))
    return any(isinstance(it, ast.Attribute) and it.attr in _RETURN_INDICES for it in calls)


RULE = Rule(
    name="integer-division",
    group="legacy",
    title="Divide indices and sizes with //",
    finds="""A `/` whose result is a slice bound, an argument of `range` or a size for `view`. Also indices
        from `topk`, `argmax` or similar that are divided and then used as indices again.""",
    why="""`/` rounded integers down in Python 2, and integer tensors before torch 1.6. Today it gives a
        float, which cannot be an index or a size.""",
    error="""TypeError: slice indices must be integers or None or have an __index__ method
        IndexError: tensors used as indices must be long, int, byte or bool tensors""",
    remedy="The fix uses `//`. A quotient that is rounded, or used only in arithmetic, is left alone.",
    example=Example(
        """
        def advance(scores, states, words):
            best, flat = scores.view(-1).topk(4)
            beams = flat / words
            return states[beams], best / words
        """,
        """
        def advance(scores, states, words):
            best, flat = scores.view(-1).topk(4)
            beams = flat // words
            return states[beams], best / words
        """,
    ),
    find=find,
)

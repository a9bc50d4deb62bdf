import ast
from collections.abc import Iterator
from functools import partial

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.dataflow import assigned, follow, next_reads
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Tensor
from codemods.analysis.source.syntax import (
    argument,
    call_of,
    call_taking,
    is_constant,
    last_name,
    parent,
    root_of,
    text,
)
from codemods.editing.edits import fix, replace
from codemods.rules.base import Diagnosis, Example, Rule

_TAKE_A_MASK = torch_api.words("masked_fill masked_fill_ masked_scatter masked_scatter_ masked_select")
_KEEP_DTYPE = torch_api.words(
    """cat chunk clone contiguous cpu cuda detach expand expand_as fill_ flatten flip narrow new_ones
    new_zeros permute repeat reshape scatter_ squeeze t transpose tril tril_ triu triu_ unsqueeze view
    view_as zero_ Variable"""
)
_COMPARISONS = torch_api.words("eq ne lt le gt ge")


def find(project: Project) -> Iterator[Diagnosis]:
    if any(map(project.mentioning, _TAKE_A_MASK)):
        tensors = follow(_byte_tensors(project), partial(_next_byte_tensors, project))
        yield from (_diagnosis(tensor) for tensor in tensors if _is_mask(project, tensor))
    yield from _subtractions(project)


def _byte_tensors(project: Project) -> Iterator[ast.expr]:
    """The expressions that create a uint8 tensor."""
    yield from filter(None, map(call_of, project.attributes("byte")))
    for kind in project.references_to("torch.uint8", "torch.ByteTensor", "torch.cuda.ByteTensor"):
        call = call_of(kind) or call_taking(kind)
        if call and (
            call.func is kind
            or argument(call, None, "dtype") is kind
            or last_name(call.func) in ("to", "type")
        ):
            yield call


def _next_byte_tensors(project: Project, node: ast.expr) -> Iterator[ast.expr]:
    """The expressions that get this tensor next, or compute another uint8 tensor from it."""
    yield from next_reads(project, node)
    match outer := parent(node):
        case ast.Attribute(attr="data" | "T"):
            yield outer
        case ast.Attribute(attr=method) if call := call_of(outer):
            if method in _KEEP_DTYPE or (method == "to" and torch_api.moves(method, call)):
                yield call
        case ast.Subscript(value=whole) if whole is node:
            yield outer
        case ast.Call(func=function, args=[first, *_]) if (
            first is node and last_name(function) in _KEEP_DTYPE
        ):
            yield outer
        case ast.BinOp(left=left, op=operator):
            is_complement = isinstance(operator, ast.Sub) and is_constant(left, 1)
            if is_complement or isinstance(operator, ast.BitAnd | ast.BitOr | ast.BitXor | ast.Add):
                yield outer


def _is_mask(project: Project, node: ast.expr) -> bool:
    """Whether a tensor is used as a mask, directly or as `~tensor`.

    An inverted mask must be converted before the `~`, since on uint8 `~1` is 254 and not 0.
    """
    outer = parent(node)
    if isinstance(outer, ast.UnaryOp) and isinstance(outer.op, ast.Invert):
        later = follow([outer], partial(_next_byte_tensors, project))
        return any(_is_passed_as_mask(project, it) for it in later)
    return _is_passed_as_mask(project, node)


def _is_passed_as_mask(project: Project, node: ast.expr) -> bool:
    call = call_taking(node)
    if call is None or last_name(call.func) not in _TAKE_A_MASK:
        return False
    is_function = any(name.startswith("torch.masked_") for name in project.names(call.func))
    return argument(call, int(is_function), "mask") is node


def _diagnosis(mask: ast.expr) -> Diagnosis:
    match mask:
        case ast.Call(func=ast.Attribute(attr="byte", value=tensor)):
            edit = replace(mask, tensor, ".bool()")
        case _:
            edit = replace(mask, mask, ".bool()")
    message = f"`{text(mask)}` can have dtype uint8, but a mask must be boolean; the fix calls `.bool()`"
    return Diagnosis(mask, message, fix(edit))


def _subtractions(project: Project) -> Iterator[Diagnosis]:
    """Finds `1 - mask` on a boolean tensor. It worked when comparisons returned uint8."""
    for module in project.mentioning("torch"):
        for node in module.unordered(ast.BinOp):
            if type(node.op) is ast.Sub and is_constant(node.left, 1) and _is_boolean(project, node.right):
                yield _subtraction(node)


def _subtraction(node: ast.BinOp) -> Diagnosis:
    fault = f"`{text(node.right)}` is a boolean tensor, which cannot be subtracted"
    outer = parent(node)
    if isinstance(outer, ast.BinOp) and isinstance(outer.op, ast.Add | ast.Sub):
        # On booleans `+` is a logical or, and `-` raises.
        edit = replace(node.right, node.right, ".byte()")
        return Diagnosis(node, f"{fault}; the fix calls `.byte()`", fix(edit))
    code = ("~(", node.right, ")") if isinstance(node.right, ast.Compare) else ("~", node.right)
    return Diagnosis(node, f"{fault}; the fix uses `~`", fix(replace(node, *code)))


def _is_boolean(project: Project, node: ast.expr) -> bool:
    def compares(made: ast.expr) -> bool:
        if isinstance(made, ast.Compare):
            return all(isinstance(value, Tensor) for value in project.infer(made))
        if not isinstance(made, ast.Call) or not isinstance(made.func, ast.Attribute):
            return False
        # pandas and `operator` have functions of the same names, whose results can be subtracted.
        owners = (getattr(value, "name", "") for value in project.infer(root_of(made)))
        return made.func.attr in _COMPARISONS and not any(
            it.startswith(("operator", "pandas")) for it in owners
        )

    made = assigned(node) or [node]
    return all(map(compares, made))


RULE = Rule(
    name="byte-mask",
    group="legacy",
    title="Use masks of booleans",
    finds="""A uint8 tensor that is passed as the mask of `masked_fill`, `masked_select` or `masked_scatter`,
        and `1 - mask` on the result of a comparison. Other uint8 tensors, such as images and indices, are
        left alone.""",
    why="""Masks were uint8 before torch 1.2, and are boolean now. These functions reject uint8, `~` on uint8
        inverts the bits and so leaves every element true, and boolean tensors cannot be subtracted.""",
    error="""RuntimeError: masked_fill_ only supports boolean masks, but got mask with dtype unsigned char
        RuntimeError: Subtraction, the `-` operator, with a bool tensor is not supported.""",
    remedy="""The mask gets `.bool()` where it is used, so other code still sees uint8. `1 - mask` becomes
        `~mask`, or `1 - mask.byte()` in a sum.""",
    example=Example(
        """
        import torch

        def causal(scores):
            future = torch.ones_like(scores).triu(1).byte()
            return scores.masked_fill(future, -1e9)
        """,
        """
        import torch

        def causal(scores):
            future = torch.ones_like(scores).triu(1).byte()
            return scores.masked_fill(future.bool(), -1e9)
        """,
    ),
    find=find,
)

import ast
import re
from collections.abc import Iterator
from itertools import chain

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import NONE, NUMBER, UNKNOWN, External, Made, Plain, Tensor, Value
from codemods.analysis.pytorch.gradients import filled_by
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module, per_file
from codemods.analysis.source.syntax import (
    call_of,
    call_taking,
    function_of,
    is_constant,
    is_load,
    last_name,
    parent,
    start,
    statement_of,
    text,
)
from codemods.editing.edits import Support, fix, replace
from codemods.rules.base import Diagnosis, Example, Rule

# Not `torch.tensor`, `torch.FloatTensor` or `torch.save`, which take numbers as well.
_TORCH_FUNCTION = re.compile(r"torch\.(?!save$|.*[tT]ensor$)[\w.]+")


def find(project: Project) -> Iterator[Diagnosis]:
    for index in chain.from_iterable(map(_first_items, project.modules)):
        tensor = _without_conversions(index.value)
        is_bare = tensor is index.value
        is_scalar = _is_scalar(project, tensor, is_bare)
        is_single = not is_bare and _has_one_element(project, tensor)
        fault = f"`{text(tensor)}` is a 0-dim tensor, so indexing it raises IndexError"
        if is_scalar and any(_has_tensor_member(node) for node in project.containers.references(index)):
            yield Diagnosis(index, f"{fault}; the fix drops the index", fix(replace(index, index.value)))
        elif is_scalar or (is_single and not _may_need_tensor(project, index)):
            yield Diagnosis(
                index, f"{fault}; the fix reads `.item()`", fix(replace(index, tensor, ".item()"))
            )
        elif (
            guarded := _first_item_argument(project, index.value, tensor, is_single)
        ) and not _is_used_as_tensor(project, index):
            message = (
                f"`{text(tensor)}` may be a number or a 0-dim tensor, which cannot be indexed; the fix "
                "indexes it only if it has dimensions"
            )
            yield Diagnosis(index, message, fix(replace(index, Support("first_item"), "(", guarded, ")")))


@per_file
def _first_items(module: Module) -> list[ast.Subscript]:
    """Each `x.data[0]`, `x.numpy()[0]` and similar. In a file written for `Variable`, also plain `x[0]`."""
    indexed = [n for n in module.unordered(ast.Subscript) if is_constant(n.slice, 0) and is_load(n)]
    converted = {node for node in indexed if _without_conversions(node.value) is not node.value}
    is_old = any(last_name(node.value) == "data" for node in converted) or "Variable" in module.names
    return sorted((n for n in indexed if n in converted or (is_old and _is_result(n.value))), key=start)


def _is_result(node: ast.expr) -> bool:
    """Whether a variable holds the result of a call, as `loss` and `top1, top5` do."""
    statements = map(statement_of, scopes.bindings(node)) if isinstance(node, ast.Name) else ()
    return any(isinstance(s, ast.Assign) and isinstance(s.value, ast.Call) for s in statements)


def _first_item_argument(
    project: Project, indexed: ast.expr, tensor: ast.expr, is_single: bool
) -> ast.expr | None:
    """The expression to pass to `first_item`, or None if the value is unlikely to be a scalar.

    `.numpy()[0]` usually takes the first sample of a batch, so it needs more evidence than `.data[0]`.
    """
    values = project.infer(tensor)
    if isinstance(indexed, ast.Attribute) and indexed is not tensor:
        return indexed.value if is_single or any(map(_may_be_scalar, values)) else None
    is_sometimes_scalar = any(isinstance(value, Tensor) and value.shape == "scalar" for value in values)
    is_likely = (
        is_single or is_sometimes_scalar or (UNKNOWN in values and "loss" in last_name(tensor).lower())
    )
    return indexed if indexed is not tensor and is_likely else None


def _without_conversions(node: ast.expr) -> ast.expr:
    """`x` for `x.data.cpu().numpy()`."""
    match node:
        case (
            ast.Attribute(attr="data", value=inner)
            | ast.Call(func=ast.Attribute(attr="cpu" | "detach" | "numpy", value=inner))
        ):
            return _without_conversions(inner)
    return node


def _is_scalar(project: Project, node: ast.expr, is_bare: bool) -> bool:
    """Whether it is certainly a 0-dim tensor. A NumPy scalar is ruled out if `.data` or `.cpu()` follows."""
    values = project.infer(node) - {NONE} - (set() if is_bare else {Plain("array")})
    return bool(values) and all(isinstance(value, Tensor) and value.shape == "scalar" for value in values)


def _has_one_element(project: Project, node: ast.expr) -> bool:
    """Whether `backward()` is called on it. Its shape is then usually `()`, but may be `(1,)`."""
    if not isinstance(node, ast.Name) or NUMBER in project.infer(node):
        return False
    bindings = scopes.bindings(node)
    return bool(bindings) and all(
        isinstance(b, ast.Name | ast.arg) and _is_backpropagated(b) for b in bindings
    )


def _is_backpropagated(binding: ast.Name | ast.arg) -> bool:
    """Whether `backward()` is called on a variable without a gradient, which needs a single element."""
    members = (parent(use) for use in scopes.uses(binding))
    calls = (call_of(member) for member in members if last_name(member) == "backward")
    return any(call and not call.args and all(w.arg != "gradient" for w in call.keywords) for call in calls)


def _may_be_scalar(value: Value) -> bool:
    if isinstance(value, External | Made):
        return value.name.startswith("torch.nn.")
    return value in (UNKNOWN, NUMBER) or (isinstance(value, Tensor) and value.shape != "sized")


def _has_tensor_member(node: ast.expr) -> bool:
    outer = parent(node)
    return isinstance(outer, ast.Attribute) and not hasattr(float, outer.attr)


def _may_need_tensor(project: Project, index: ast.expr) -> bool:
    """Whether the item is later used as a tensor or passed to torch, also by a caller or from a list."""
    queue = [(index, True)]
    for value, is_item in queue:
        if is_item and _is_used_as_tensor(project, value):
            return True
        for reference in project.containers.references(value):
            outer, call, function = parent(reference), call_taking(reference), function_of(reference)
            onward: list[tuple[ast.expr, bool]] = []
            if call and any(_TORCH_FUNCTION.fullmatch(name) for name in project.names(call.func)):
                return True
            if call:
                onward = [(read, False) for read in filled_by(project, call)]
            elif isinstance(outer, ast.List | ast.Tuple | ast.ListComp):
                onward = [(outer, False)]
            elif isinstance(outer, ast.BinOp | ast.UnaryOp):
                onward = [(outer, is_item)]
            elif isinstance(outer, ast.AugAssign):
                onward = [(read, is_item) for read in project.containers.reads(outer.target)]
            elif isinstance(outer, ast.Return) and function:
                onward = [(caller, is_item) for caller, _ in project.calls.callers(function)]
            queue += [step for step in onward if step not in queue]
    return False


def _is_used_as_tensor(project: Project, node: ast.expr) -> bool:
    """Whether the item is indexed, unpacked or has an attribute read, which would fail on a number."""
    for reference in project.containers.references(node):
        outer, call = parent(reference), call_taking(reference)
        if isinstance(outer, ast.Attribute) or (
            isinstance(outer, ast.Subscript) and outer.value is reference
        ):
            return True
        if isinstance(outer, ast.For | ast.comprehension | ast.Starred):
            return True
        if isinstance(outer, ast.Assign) and isinstance(outer.targets[0], ast.Tuple):
            return True
        if call and last_name(call.func) == "len":
            return True
        for parameter in project.calls.receivers(reference, call) if call else ():
            if any(
                last_name(parent(use)) in torch_api.METADATA | {"cpu", "numpy"}
                for use in scopes.uses(parameter)
            ):
                return True
    return False


RULE = Rule(
    name="scalar-index",
    group="legacy",
    title="Read scalars with .item()",
    finds="""`.data[0]` and `.numpy()[0]` on a value that is, or may be, a 0-dim tensor, and `[0]` on one that
        certainly is. Assignments, batches, items that are indexed further or used as tensors, and objects
        with their own `data` attribute are left alone.""",
    why="Losses and reductions are 0-dim tensors since torch 0.4, so indexing them raises.",
    error="IndexError: invalid index of a 0-dim tensor. Use `tensor.item()` in Python",
    remedy="""A known scalar is read with `.item()`. If a tensor method follows, the index is just dropped.
        Where the value may also be a Python number or a batch, `first_item` decides at run time, and indexes
        a batch as before.""",
    example=Example(
        """
        def report(errors, penalty):
            loss = errors.detach().mean()
            return loss.data[0], penalty.data[0]
        """,
        """
        import ddp_support as ddp
        def report(errors, penalty):
            loss = errors.detach().mean()
            return loss.item(), ddp.first_item(penalty)
        """,
    ),
    find=find,
)

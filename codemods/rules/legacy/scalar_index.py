import ast
from collections.abc import Iterator

from codemods.analysis import scopes, torch_api
from codemods.analysis.project import Project
from codemods.analysis.syntax import call_of, call_taking, is_constant, is_load, last_name, parent, text
from codemods.analysis.values import NONE, NUMBER, UNKNOWN, External, Made, Plain, Tensor
from codemods.editing.edits import Support, fix, replace
from codemods.rules.base import Diagnosis, Example, Rule


def find(project: Project) -> Iterator[Diagnosis]:
    for member in project.attributes("data", "numpy", "cpu"):
        indexed = member if member.attr == "data" else call_of(member)
        index = parent(indexed) if indexed else None
        if not isinstance(index, ast.Subscript) or index.value is not indexed:
            continue
        if not is_constant(index.slice, 0) or not is_load(index):
            continue
        tensor = _without_conversions(member.value)
        if _is_scalar(project, tensor):
            message = f"`{text(tensor)}` has no dimensions, so indexing it raises IndexError; the fix reads `.item()`"
            yield Diagnosis(index, message, fix(replace(index, tensor, ".item()")))
        elif (
            member.attr != "cpu"
            and _may_be_scalar(project, tensor)
            and not _is_used_as_tensor(project, index)
        ):
            message = (
                f"`{text(tensor)}` may be a number or have no dimensions, and then indexing it raises; "
                "the fix returns such a value as it is, and indexes any other"
            )
            yield Diagnosis(
                index,
                message,
                fix(
                    replace(
                        index,
                        Support("first_item"),
                        "(",
                        member.value if member.attr == "data" else indexed,
                        ")",
                    )
                ),
            )


def _without_conversions(node: ast.expr) -> ast.expr:
    """`x` for `x.data.cpu()`."""
    match node:
        case (
            ast.Attribute(attr="data", value=inner)
            | ast.Call(func=ast.Attribute(attr="cpu" | "detach", value=inner))
        ):
            return _without_conversions(inner)
    return node


def _is_scalar(project: Project, node: ast.expr) -> bool:
    values = project.infer(node) - {NONE}
    if values and all(isinstance(value, Tensor) and value.shape == "scalar" for value in values):
        return True
    if not isinstance(node, ast.Name) or any(
        isinstance(value, Plain) and value == NUMBER for value in values
    ):
        return False
    bindings = scopes.bindings(node)
    return bool(bindings) and all(
        isinstance(b, ast.Name | ast.arg) and _is_backpropagated(b) for b in bindings
    )


def _is_backpropagated(binding: ast.Name | ast.arg) -> bool:
    """`backward()` without a gradient takes only a tensor of one element."""
    members = (parent(use) for use in scopes.uses(binding))
    calls = (call_of(member) for member in members if last_name(member) == "backward")
    return any(call and not call.args and all(w.arg != "gradient" for w in call.keywords) for call in calls)


def _may_be_scalar(project: Project, node: ast.expr) -> bool:
    return any(
        (isinstance(value, Tensor) and value.shape != "sized")
        or value in (UNKNOWN, NUMBER)
        or (isinstance(value, External | Made) and value.name.startswith("torch.nn."))
        for value in project.infer(node)
    )


def _is_used_as_tensor(project: Project, node: ast.expr) -> bool:
    """Whether the first item is indexed, unpacked or given to torch, which no Python number could be."""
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
    finds="""`.data[0]`, `.numpy()[0]` and `.cpu()[0]` on a value that has, or may have, no dimensions.
        Assignments, items that are indexed further or used as tensors, batches, and objects with a `data`
        attribute of their own are left alone.""",
    why="Losses and reductions have no dimensions since torch 0.4, so indexing them raises.",
    error="IndexError: invalid index of a 0-dim tensor. Use `tensor.item()` in Python",
    remedy="""A known scalar is read with `.item()`. Where the value may also be a Python number or a real
        batch, `first_item` decides at run time, and indexes a batch as before.""",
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

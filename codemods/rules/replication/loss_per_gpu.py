import ast
import re
from collections.abc import Iterator
from functools import partial

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.unpacking import ANY, Part, Path, makers, results, taken_from, trace
from codemods.analysis.inference.values import Made, Plain, Tensor
from codemods.analysis.pytorch.scattering import Scattering
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    ancestors,
    argument,
    call_of,
    conditions,
    is_constant,
    is_load,
    last_name,
    module_of,
    parent,
    returned,
    statement_of,
    string,
    within,
)
from codemods.editing.edits import Edit, Insert, fix, replace
from codemods.rules.base import Diagnosis, Example, Rule

_LOSS = re.compile("loss|cost|nll", re.IGNORECASE)


def find(project: Project) -> Iterator[Diagnosis]:
    scattering = project.fact(Scattering)
    seen: set[ast.AST] = set()
    for tensor, use in _scalar_uses(project) if scattering.calls else ():
        steps = trace([(tensor, ())], partial(_step, project, use == "backward"))
        for call, path in steps:
            if not isinstance(call, ast.Call) or call not in scattering.calls:
                continue
            trail = _trail(steps, (call, path))
            place = next(node for node, rest in trail if not rest and _can_be_reduced(node))
            forwards = scattering.calls[call].forwards
            losses = makers(project, [(it, path) for forward in forwards for it in returned(forward)])
            is_named = use == "backward" and any(_LOSS.search(_label(part)) for part in trail)
            is_scalar = bool(losses) and all(_is_scalar(project, loss) for loss in losses)
            if place in seen or not (is_scalar or is_named):
                continue
            seen.add(place)
            kinds = {_reduction(project, loss) for loss in losses}
            method = "sum" if kinds == {"sum"} else "mean"
            yield Diagnosis(
                place,
                f"DataParallel returns one value for each GPU here, so `{use}()` fails; the fix takes their "
                f"{method}",
                fix(_reduced(place, method), safe=is_scalar and kinds == {method}),
            )


def _scalar_uses(project: Project) -> Iterator[tuple[ast.expr, str]]:
    """The tensors on which `backward()` or `item()` is called.

    `item()` is common, so it counts only in files that call a wrapper.
    """
    beside_a_wrapper = set(map(module_of, project.fact(Scattering).calls))
    for method in project.attributes("backward", "item"):
        is_near = method.attr == "backward" or module_of(method) in beside_a_wrapper
        if is_near and (call := call_of(method)) and not argument(call, 0, "gradient"):
            yield method.value, method.attr


def _step(project: Project, enters_calls: bool, node: ast.AST, path: Path) -> list[Part]:
    """One step back from a value, through operations that keep its number of elements."""
    match node:
        case ast.Name() if not is_load(node) and _is_handled(node):
            return []
        case ast.Name() if isinstance(change := parent(node), ast.AugAssign) and change.target is node:
            return [(change.value, path), *((binding, path) for binding in scopes.bindings(node))]
        case ast.Attribute(attr="data", value=value) | ast.UnaryOp(operand=value):
            return [(value, path)]
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div()) if not path:
            return [(node.left, ()), (node.right, ())]
        case ast.Call(func=ast.Attribute(attr="detach" | "cpu" | "float", value=value)):
            return [(value, path)]
        case ast.Call(func=ast.Attribute(attr="scale"), args=[value]):  # a GradScaler
            return [(value, path)]
        case ast.Call(func=ast.Name(id="sum"), args=[ast.GeneratorExp(elt=item) | ast.ListComp(elt=item)]):
            return [(item, path)]
        case ast.Call(func=ast.Name(id="sum"), args=[ast.Call(func=ast.Attribute(attr="values") as method)]):
            return [(method.value, (ANY,))]
        case ast.Call() if enters_calls and node not in project.fact(Scattering).calls:
            return taken_from(project, node, path) or results(project, node, path)
    return taken_from(project, node, path)


def _is_handled(variable: ast.Name) -> bool:
    """Whether the code reduces the variable itself, as under `if n_gpu > 1:`.

    Logging its mean is not enough.
    """
    for use in scopes.uses(variable):
        statement = statement_of(use)
        parts = [statement.value] if isinstance(statement, ast.Assign | ast.Expr) else [statement]
        if not any(it.attr in ("mean", "sum") for part in parts for it in within(part, ast.Attribute)):
            continue
        stores = (it for it in within(statement, ast.Name) if it.id == variable.id)
        if any(not is_load(it) or mutation(it) for it in stores) or conditions(use) != conditions(variable):
            return True
    return False


def _trail(steps: dict[Part, Part | None], first: Part) -> list[Part]:
    """The steps from the wrapper's call to the use."""
    trail = [first]
    while later := steps[trail[-1]]:
        trail.append(later)
    return trail


def _can_be_reduced(node: ast.AST) -> bool:
    """Whether `.mean()` can be applied here: to an expression, or to a variable after tuple unpacking."""
    if isinstance(getattr(node, "ctx", None), ast.Store):
        row = next(outer for outer in ancestors(node) if not isinstance(outer, ast.Tuple | ast.List))
        return isinstance(row, ast.Assign) and isinstance(node, ast.Name)
    return True


def _reduced(place: ast.AST, method: str) -> Edit:
    assert isinstance(place, ast.expr)
    if isinstance(place, ast.Name) and not is_load(place):
        return Insert(statement_of(place), (f"{place.id} = {place.id}.{method}()",), after=True)
    return replace(place, place, f".{method}()")


def _label(part: Part) -> str:
    """A value's key, or else its name. For `losses[0]` that is `0`, since it may be one sample's loss."""
    node, path = part
    return " ".join(map(str, path)) or last_name(node)


def _is_scalar(project: Project, part: Part) -> bool:
    node, path = part
    values = project.infer(node) - {Plain("array")}  # `mean()` of an unknown value may be either
    return not path and {isinstance(it, Tensor) and it.shape == "scalar" for it in values} == {True}


def _reduction(project: Project, part: Part) -> str:
    """How a loss combines its samples: "mean", "sum", or empty if that is not clear."""

    def terms(node: ast.AST, path: Path) -> list[Part]:
        match node:
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                return [(node.left, ()), (node.right, ())]
            case ast.BinOp(op=ast.Mult()):
                return [(it, ()) for it in (node.left, node.right) if _is_scalar(project, (it, ()))]
            case ast.UnaryOp(operand=value) | ast.BinOp(op=ast.Div(), left=value, right=ast.Constant()):
                return [(value, ())]
        return taken_from(project, node, path) or results(project, node, path)

    ends = (node for node, path in trace([part], terms) if not terms(node, path))
    kinds = {_reduction_of_call(project, node) if isinstance(node, ast.Call) else "" for node in ends}
    return kinds.pop() if len(kinds) == 1 else ""


def _reduction_of_call(project: Project, call: ast.Call) -> str:
    name = last_name(call.func)
    if name in ("mean", "sum"):
        return name
    layers = [(it.name, it.call) for it in project.infer(call.func) if isinstance(it, Made)]
    kinds = set()
    for kind, options in layers or [(name, call)]:
        if not torch_api.reduces_loss(kind, options) or is_constant(
            argument(options, None, "size_average"), False
        ):
            return ""
        kinds.add("sum" if string(argument(options, None, "reduction")) == "sum" else "mean")
    return kinds.pop() if len(kinds) == 1 else ""


RULE = Rule(
    name="loss-per-gpu",
    group="replication",
    title="Reduce a loss that comes back once for each GPU",
    finds="""A loss that a wrapped model returns, and that reaches `backward()` or `item()` without a
        `mean()` or `sum()`.""",
    why="Each replica returns a scalar, and DataParallel gathers them into a vector.",
    error="RuntimeError: grad can be implicitly created only for scalar outputs",
    remedy="""The fix takes the mean of a loss that is a mean, and the sum of one that is a sum. On one device
        both change nothing. Where `forward` does not show which it is, the mean is an unsafe fix.
        A mean of means weighs each chunk the same, even if the last is shorter.""",
    example=Example(
        """
        import torch
        from torch import nn

        class Regressor(nn.Linear):
            def forward(self, x, y):
                return nn.functional.mse_loss(super().forward(x), y)

        model = nn.DataParallel(Regressor(4, 1))
        loss = model(torch.ones(6, 4), torch.ones(6, 1))
        loss.backward()
        """,
        """
        import torch
        from torch import nn

        class Regressor(nn.Linear):
            def forward(self, x, y):
                return nn.functional.mse_loss(super().forward(x), y)

        model = nn.DataParallel(Regressor(4, 1))
        loss = model(torch.ones(6, 4), torch.ones(6, 1)).mean()
        loss.backward()
        """,
    ),
    find=find,
)

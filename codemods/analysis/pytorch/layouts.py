"""Follows a tensor back through the operations that keep its leading dimensions.

hidden = self.embed(tokens).relu()    # still has the batch dimension of `tokens`
hidden.mean(0)                        # does not
"""

import ast
import re
from functools import partial

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import is_self, own_attribute
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.unpacking import Part, Path, results, taken_from, trace
from codemods.analysis.inference.values import UNKNOWN, Made
from codemods.analysis.pytorch.scattering import Scattering
from codemods.analysis.source.syntax import (
    Callable,
    argument,
    arguments,
    is_constant,
    last_name,
    root_of,
    text,
    within,
)

_ELEMENTWISE = torch_api.words(
    """abs bool clamp clone contiguous cuda detach div double dropout elu exp float gelu half layer_norm
    leaky_relu linear log log_softmax long masked_fill mul ne eq gt normalize pow relu sigmoid silu softmax
    index_select sqrt tanh to type type_as Variable"""
)
_RESHAPING = torch_api.words("view reshape adaptive_avg_pool2d avg_pool2d max_pool2d interpolate")
_ALONG_A_DIMENSION = torch_api.words("mean sum max amax norm squeeze unsqueeze flatten")
_ORDER = re.compile("sort|order|perm|restore|recover", re.IGNORECASE)
_WITHOUT_ROWS = torch_api.METADATA | {"T", "weight", "bias"}
PACK = "torch.nn.utils.rnn.pack_padded_sequence"
RECURRENT = frozenset(f"torch.nn.{name}" for name in ("RNN", "LSTM", "GRU"))


def upstream(project: Project, node: ast.AST, dimensions: int = 1, path: Path = ()) -> list[Part]:
    """The values whose first `dimensions` dimensions a tensor has kept: batch, or batch and time."""
    return list(trace([(node, path)], partial(_step, project, dimensions)))


def inputs_behind(project: Project, node: ast.AST, dimensions: int = 1) -> list[ast.arg]:
    """The inputs of a wrapped model whose leading dimensions a tensor has kept."""
    inputs = project.fact(Scattering).inputs
    parts = upstream(project, node, dimensions)
    return [it for it, path in parts if isinstance(it, ast.arg) and it in inputs and _is_item(path)]


def has_batch_rows(project: Project, node: ast.AST) -> bool:
    """Whether a tensor's first dimension is the batch dimension that a wrapper has scattered."""
    return any(map(project.fact(Scattering).inputs.get, inputs_behind(project, node)))


def elementwise_operands(body: Callable) -> list[list[ast.expr]]:
    """The operands of each operation in a function that needs their leading dimensions to agree."""
    groups = [[it.left, it.right] for it in within(body, ast.BinOp) if not isinstance(it.op, ast.MatMult)]
    for call in within(body, ast.Call):
        if last_name(call.func) in ("masked_fill", "masked_fill_") and isinstance(call.func, ast.Attribute):
            groups.append([call.func.value, *call.args[:1]])
        elif last_name(call.func) == "cat" and call.args:
            groups.append(getattr(call.args[0], "elts", []))
    return groups


def is_a_matrix(project: Project, node: ast.expr) -> bool:
    """Whether a tensor is known to have two dimensions, from a reshape or from how its input is made."""
    parts = [it for it, _ in upstream(project, node)]
    given = ((it, call) for call in project.fact(Scattering).calls for it in arguments(call))
    passed = [it for it, call in given if set(project.calls.receivers(it, call)).intersection(parts)]
    parts += [it for value in passed for it, _ in upstream(project, value)]
    ranks = {_rank(it) for it in parts if isinstance(it, ast.Call)} - {None}
    return ranks == {2} and not any(isinstance(it, ast.Subscript) for it in parts)


def _rank(call: ast.Call) -> int | None:
    """The number of dimensions that a call gives its result; 0 if it changes that in an unknown way."""
    name = last_name(call.func)
    if name == "flatten":
        return 2 if text(call).replace("start_dim=", "").endswith(("(1)", " 1)", ",1)")) else 0
    if name in ("view", "reshape", "rand", "randn", "ones", "zeros"):
        return len(call.args)
    return 0 if name in _ALONG_A_DIMENSION and "keepdim" not in text(call) else None


def recurrent_layers(project: Project, call: ast.AST) -> list[ast.Call]:
    """The constructor calls of the layers that a call runs, if those are all RNN, LSTM or GRU."""
    if not isinstance(call, ast.Call) or not is_self(root_of(call.func)):
        return []
    values = project.infer(call.func)
    found = [value.call for value in values if isinstance(value, Made) and value.name in RECURRENT]
    return found if len(found) == len(values - {UNKNOWN}) else []


def _is_item(path: Path) -> bool:
    """Whether a path has only string keys. An integer may index into a tensor, and drop its dimension."""
    return all(isinstance(key, str) for key in path)


def _step(project: Project, dimensions: int, node: ast.AST, path: Path) -> list[Part]:
    match node:
        case ast.arg():
            boundary = project.fact(Scattering)
            return [] if node in boundary.inputs else [(it, path) for it in boundary.passed_to(node)]
        case ast.Attribute(attr=name) if name in _WITHOUT_ROWS:
            return []
        case ast.Attribute(attr="data", value=value) | ast.UnaryOp(operand=value):
            return [(value, path)]
    if found := taken_from(project, node, path):
        return found
    if isinstance(node, ast.Call):
        return results(project, node, path) or [(it, ()) for it in _operands(project, node, dimensions, path)]
    match node:
        case _ if path:
            return []
        case ast.BinOp(op=ast.MatMult(), left=left):
            return [(left, ())]
        case ast.BinOp(left=left, right=right) | ast.Compare(left=left, comparators=[right]):
            return [(left, ()), (right, ())]
        case ast.Subscript(value=value, slice=ast.Tuple(elts=indices)) if _keeps(indices, dimensions):
            return [(value, ())]
        case ast.Subscript(value=value, slice=index) if _is_an_order(index):
            return [(value, ())]
    return []


def _is_an_order(index: ast.expr) -> bool:
    """Whether an index is named like a permutation, as when a batch is sorted by length."""
    return isinstance(index, ast.Name | ast.Call) and bool(_ORDER.search(text(index)))


def _keeps(indices: list[ast.expr], dimensions: int) -> bool:
    whole = [isinstance(it, ast.Slice) and not (it.lower or it.upper or it.step) for it in indices]
    return all(whole[:dimensions]) or is_constant(indices[0], ...)


def _operands(project: Project, call: ast.Call, dimensions: int, path: Path) -> list[ast.expr]:
    name, callee = last_name(call.func), call.func
    is_own = is_self(root_of(callee)) and (own_attribute(callee) or isinstance(callee, ast.Subscript))
    if is_own or (isinstance(callee, ast.Name) and any(map(project.classes.is_layer, project.infer(callee)))):
        return _layer_inputs(project, call, dimensions, path)
    is_function = any(it.startswith("torch.") and "()" not in it for it in project.names(callee))
    tensor = argument(call, 0, "input") if is_function else getattr(callee, "value", None)
    dim = argument(call, None if name == "norm" else is_function, "start_dim" if name == "flatten" else "dim")
    if tensor is None or path not in ((), (0,) * (name == "max")):
        return []
    if name == "cat":
        return getattr(tensor, "elts", []) if dimensions == 1 or _is_beyond(dim, dimensions) else []
    if name in _ALONG_A_DIMENSION:
        return [tensor] if _is_beyond(dim, dimensions) or (name == "squeeze" and dim is None) else []
    return [tensor] if name in _ELEMENTWISE or (name in _RESHAPING and dimensions == 1) else []


def _layer_inputs(project: Project, call: ast.Call, dimensions: int, path: Path) -> list[ast.expr]:
    if recurrent_layers(project, call):
        return call.args[:1] if path == (0,) else []
    layers = project.infer(call.func)
    stacks = frozenset(it for it in layers if getattr(it, "name", "") == "torch.nn.Sequential")
    kinds = [getattr(it, "name", "") for it in layers - stacks | project.containers.item(stacks, None)]
    if dimensions > 1:  # other layers may pool over the steps
        stepwise = ("Linear", "Dropout", "Embedding", "LayerNorm", "ReLU", "Tanh", "Softmax", "Sigmoid")
        return call.args[:1] if not path and all(kind.endswith(stepwise) for kind in kinds) else []
    return [] if any("Loss" in kind for kind in kinds) else arguments(call)[:1]


def _is_beyond(dim: ast.expr | None, dimensions: int) -> bool:
    """Whether `dim` lies after the leading dimensions. A negative one is assumed to."""
    listed = dim.elts if isinstance(dim, ast.Tuple | ast.List) else [dim]
    return all(
        isinstance(it, ast.UnaryOp)
        or (isinstance(it, ast.Constant) and isinstance(it.value, int) and it.value >= dimensions)
        for it in listed
    )

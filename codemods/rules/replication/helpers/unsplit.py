"""Finds arguments with one item for each sample that `scatter` does not split, such as lists of strings."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import own_attribute
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.unpacking import makers
from codemods.analysis.inference.values import Container, Made, Plain, Tensor, Value, one
from codemods.analysis.pytorch.layouts import PACK, elementwise_operands, has_batch_rows, upstream
from codemods.analysis.pytorch.scattering import Scattering
from codemods.analysis.pytorch.tensor_flow import Flow
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    argument,
    arguments,
    call_of,
    call_taking,
    function_of,
    is_spread,
    last_name,
    parent,
    string,
    targets_of,
)
from codemods.rules.replication.helpers.batches import scattered_arguments, values_of
from codemods.rules.replication.helpers.named_tuples import opaque_type

_OF_STRINGS = torch_api.words("lower upper strip startswith endswith replace encode")


@dataclass(frozen=True)
class Unsplit:
    node: ast.expr
    kind: str
    """The name of the object's type; empty for a list."""
    cls: ast.ClassDef | None = None


def unsplit_inputs(project: Project) -> list[Unsplit]:
    found: list[Unsplit] = []
    for call, node, parameter in project.fact(scattered_arguments):
        uses = project.fact(Scattering).uses(parameter)
        if any(_is_used_as_a_tensor(project, use) for use in uses):
            continue
        is_alone = len(arguments(call)) == 1 and not is_spread(call)
        members = [it for it in map(parent, uses) if isinstance(it, ast.Attribute) and not call_of(it)]
        fields = [it for it in members if it.attr not in (*torch_api.METADATA, "data", "T")]
        if fields or is_alone:
            found += _objects(project, node, fields, is_alone)
        if not fields and _is_plain_list(project, node, uses, is_alone):
            found.append(Unsplit(node, ""))
    return list(dict.fromkeys(found))


def _is_used_as_a_tensor(project: Project, use: ast.Name) -> bool:
    """A cheap test for the common case, so that the argument need not be traced back."""
    call = call_taking(use)
    layers = project.infer(call.func) if call and own_attribute(call.func) else ()
    is_given_to_torch = any(
        isinstance(it, Made) and torch_api.has_weights(it.name) and it.name.startswith("torch.nn.")
        for it in layers
    )
    return is_given_to_torch or last_name(parent(use)) in ("view", "permute", "unsqueeze", "contiguous")


def _objects(
    project: Project, node: ast.expr, fields: list[ast.Attribute], is_alone: bool
) -> Iterator[Unsplit]:
    values, is_loaded = values_of(project, node)
    for value in values:
        if kind := opaque_type(project, value):
            tensors = [it for it in fields if _holds_a_tensor(project, value, it.attr)]
            if is_alone or is_loaded or (tensors and Flow(project, tensors).needs_replica_device):
                yield Unsplit(node, *kind)


def _holds_a_tensor(project: Project, owner: Value, field: str) -> bool:
    return any(isinstance(it, Tensor) and it.shape != "scalar" for it in project.members.of(owner, field))


def _is_plain_list(project: Project, node: ast.expr, uses: list[ast.Name], is_alone: bool) -> bool:
    items = [item for use in uses for item in _items_by_row(project, use)]
    items += [item for use in uses for item in _items_made_into_rows(project, use)]
    if not (items or is_alone or any(_gives_lengths(project, use) for use in uses)):
        return False
    if any(_is_used_as_a_string(project, item) for item in items):
        return True
    sources = [it for it, path in makers(project, [(node, ())]) if isinstance(it, ast.Call) and not path]
    if not is_alone and any(last_name(it.func) in ("tolist", "numpy") for it in sources):
        return True
    lists = [
        it for it in values_of(project, node)[0] if isinstance(it, Container) and it.kind in ("list", "tuple")
    ]
    return any(_holds_no_tensor(project, it) for it in lists)


def _holds_no_tensor(project: Project, container: Container) -> bool:
    if isinstance(container.node, ast.Call) and last_name(container.node.func) == "DataLoader":
        return True
    leaves = project.containers.leaves(one(container))
    return bool(leaves) and all(isinstance(leaf, Plain) and leaf.kind != "none" for leaf in leaves)


def _items_by_row(project: Project, use: ast.Name) -> list[ast.expr]:
    """The items of an argument that `forward` pairs with the rows of a chunk, by `zip` or by an index."""
    call, outer = call_taking(use), parent(use)
    if call and last_name(call.func) == "zip" and use in call.args:
        if not any(other is not use and _is_rows(project, other) for other in call.args):
            return []
        row = getattr(parent(call), "target", None)
        targets = row.elts[call.args.index(use) :][:1] if isinstance(row, ast.Tuple) else []
        return [use, *(read for target in targets for read in project.containers.reads(target))]
    if isinstance(outer, ast.Subscript) and outer.value is use and _counts_rows(project, outer.slice):
        return [outer, *(read for target in targets_of(outer) for read in project.containers.reads(target))]
    loop = parent(call) if call and last_name(call.func) == "enumerate" else None
    match getattr(loop, "target", None):
        case ast.Tuple(elts=[ast.Name() as counter, item]):
            slots = (it for it in map(parent, scopes.uses(counter)) if isinstance(it, ast.Subscript))
            if any(_is_rows(project, slot.value) for slot in slots):
                return [use, *project.containers.reads(item)]
    return []


def _gives_lengths(project: Project, use: ast.Name) -> bool:
    call = call_taking(use)
    return call is not None and PACK in project.names(call.func) and argument(call, 1, "lengths") is use


def _items_made_into_rows(project: Project, use: ast.Name) -> list[ast.expr]:
    """Matches `x + torch.tensor([table[name] for name in names])`, and returns the reads of `name`."""
    loop, body = parent(use), function_of(use)
    if not isinstance(loop, ast.comprehension) or body is None or not (maker := call_taking(parent(loop))):
        return []
    items = [it for it in project.containers.reads(loop.target) if _is_used_as_a_string(project, it)]
    for group in elementwise_operands(body) if items else ():
        looked_up = [node for node in group if (maker, ()) in upstream(project, node)]
        if looked_up and any(_is_rows(project, node) for node in group if node not in looked_up):
            return items
    return []


def _is_rows(project: Project, node: ast.expr) -> bool:
    """Whether it is a tensor with the batch in dimension 0, and not another list."""
    bindings = scopes.bindings(node) if isinstance(node, ast.Name) else []
    given = [it for _, it, parameter in project.fact(scattered_arguments) if parameter in bindings]
    is_list = any(isinstance(value, Container) for value in project.inference.union([node, *given]))
    return not is_list and has_batch_rows(project, node)


def _counts_rows(project: Project, index: ast.expr) -> bool:
    """Whether an index loops over the samples of a tensor."""
    for binding in scopes.bindings(index) if isinstance(index, ast.Name) else ():
        target = parent(binding) if isinstance(parent(binding), ast.Tuple) else binding
        match getattr(parent(target), "iter", None):
            case ast.Call(func=ast.Name(id="enumerate"), args=[rows]) if target is not binding:
                return _is_rows(project, rows)
            case ast.Call(func=ast.Name(id="range"), args=[count]):
                tensors = (_counted(node, path) for node, path in makers(project, [(count, ())]))
                return any(tensor and _is_rows(project, tensor) for tensor in tensors)
    return False


def _counted(node: ast.AST, path: tuple[int | str, ...]) -> ast.expr | None:
    """`x` for `len(x)`, `x.size(0)` and `x.shape[0]`."""
    match node, path:
        case ast.Call(func=ast.Name(id="len"), args=[tensor]), ():
            return tensor
        case ast.Call(func=ast.Attribute(attr="size", value=tensor), args=[ast.Constant(value=0)]), ():
            return tensor
        case ast.Call(func=ast.Attribute(attr="size", value=tensor), args=[]), (0,):
            return tensor
        case ast.Name() | ast.arg(), ("shape", 0):
            return next(iter(scopes.uses(node)), None)
        case ast.expr(), ("shape", 0):
            return node
    return None


def _is_used_as_a_string(project: Project, item: ast.expr) -> bool:
    match parent(item):
        case ast.Attribute(attr=method):
            return method in _OF_STRINGS
        case ast.Compare(comparators=[other]):
            return string(other) is not None
        case ast.Subscript(value=table) if table is not item:
            tables = project.infer(table)
            keys = (key for it in tables for key in getattr(getattr(it, "node", None), "keys", ()))
            return any(getattr(it, "name", "") == "torch.nn.ModuleDict" for it in tables) or any(
                map(string, keys)
            )
    return False

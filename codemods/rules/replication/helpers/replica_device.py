"""Writes an expression for the replica's device, and the edits that move a tensor there."""

import ast

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import method_around, self_name
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Tensor
from codemods.analysis.pytorch import whole_models
from codemods.analysis.pytorch.replica_tensors import tensor_on_same_device
from codemods.analysis.pytorch.tensor_flow import Flow
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    call_of,
    call_taking,
    function_of,
    inside,
    is_load,
    last_name,
    parent,
)
from codemods.editing.edits import AddArgument, Code, Edit, Support, quoted, replace


def device_of_operand(project: Project, flow: Flow, place: ast.expr) -> Code | None:
    """`x.device`, for a tensor `x` that the value is combined with."""
    name = tensor_on_same_device(project, flow.operands, place)
    return (f"{name.id}.device",) if name else None


def device_of_module(project: Project, place: ast.expr, otherwise: Code = ()) -> Code | None:
    """`ddp.device_of(self, otherwise)`. None outside a module, or in one that TorchScript compiles."""
    instance, cls = self_name(method_around(place)), project.classes.module_around(place)
    if instance is None or cls is None or cls in project.fact(whole_models.scripted):
        return None
    return (Support("device_of"), f"({instance}", *((", ", *otherwise) if otherwise else ()), ")")


def move_to_replica(project: Project, node: ast.expr, flow: Flow, depth: int = 2) -> list[Edit] | None:
    """The edits that put a tensor on the replica's GPU where it is created or read.

    None if that is unsafe.
    """
    if flow.needs_host or (not isinstance(node, ast.Call) and _is_changed_in_place(project, node)):
        return None
    device = device_of_operand(project, flow, node)
    if not device and depth and (edits := _moves_in_callers(project, node, flow, depth)):
        return edits
    # A CPU tensor that is only returned works on one GPU, so outside a replica it must stay on the CPU.
    device = device or device_of_module(project, node, () if flow.gpu_operations else (quoted("cpu", node),))
    if device is None or isinstance(parent(node), ast.AugAssign):
        return None
    if isinstance(node, ast.Call) and _takes_device(project, node):
        return [AddArgument(node, ("device=", *device))]
    return [replace(node, node, ".to(", *device, ")")]


def _takes_device(project: Project, call: ast.Call) -> bool:
    """Whether it is a factory such as `torch.zeros`. With `generator` or `pin_memory` it needs the CPU."""
    is_factory = any(f"torch.{name}" in project.names(call.func) for name in torch_api.FACTORIES)
    return is_factory and not any(word.arg in ("generator", "pin_memory") for word in call.keywords)


def _moves_in_callers(project: Project, node: ast.expr, flow: Flow, depth: int) -> list[Edit] | None:
    """Moves a helper's result in its callers, for a helper that has no tensor to take the device from."""
    function = function_of(node)
    if not function or not flow.gpu_operations or any(inside(it, function) for it in flow.gpu_operations):
        return None
    callers = [call for call, _ in project.calls.callers(function)]
    if not all(isinstance(value, Tensor) for value in project.inference.union(callers)):
        return None
    edits: list[Edit] = []
    for call in dict.fromkeys(callers):
        if not inside(call, function) and (further := Flow(project, [call], True)).gpu_operations:
            if (found := move_to_replica(project, call, further, depth - 1)) is None:
                return None
            edits += found
    return edits


def _is_changed_in_place(project: Project, node: ast.expr) -> bool:
    """Whether a tensor, or a view of it, is changed in place. After a move, only the copy would change."""
    queue = [node]
    for use in (use for view in queue for use in project.containers.references(view)):
        outer, call = parent(use), call_taking(use)
        views: list[ast.expr] = []
        if isinstance(outer, ast.Subscript | ast.Attribute) and outer.value is use:
            if not is_load(outer) or torch_api.is_in_place(last_name(outer)):
                return True
            views = [] if last_name(outer) == "clone" else [call_of(outer) or outer]
        elif call:
            name = last_name(call.func)
            is_first = call.args[:1] == [use] and bool(project.names(call.func))
            if getattr(outer, "arg", "") == "out" or (is_first and torch_api.is_in_place(name)):
                return True
            if name in ("batch_norm", "instance_norm"):  # they update the statistics that they are given
                return True
            views = [read for arg in project.calls.receivers(use, call) for read in scopes.uses(arg)]
        elif isinstance(outer, ast.AugAssign) and outer.target is use:
            return True
        queue += [view for view in views if view not in queue]
    return False

"""Classifies the plain attributes that a replica shares with its original. Each gets at most one fault."""

import ast
import re
from typing import Literal

from codemods.analysis.inference.classes import is_constructor, method_around
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import NONE, UNKNOWN, External, Tensor, Value
from codemods.analysis.pytorch.inherited_attributes import Attribute, inherited
from codemods.analysis.pytorch.registry import Registry
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.pytorch.tensor_flow import Flow
from codemods.analysis.pytorch.wrappers import outer_classes
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    argument,
    assigned_value,
    call_of,
    is_constant,
    is_load,
    last_name,
    parent,
    text,
    within,
)
from codemods.rules.replication.helpers.captures import captured_by, owners_of_shared_layers
from codemods.rules.replication.helpers.layer_holders import layers_in_objects
from codemods.rules.replication.helpers.registration import (
    holds_only_registered,
    holds_registered,
    written_items,
)
from codemods.rules.replication.helpers.replicated import is_declared

Fault = Literal["unregistered", "trainable", "layer alias", "parameter alias", "tensors", "tensor"]
_MATRIX_OPERATION = re.compile(r"matmul|b?mm|spmm|einsum|linear|conv(_transpose)?\dd")


def with_fault(project: Project, fault: Fault) -> list[Attribute]:
    """The attributes that have this fault. Each fault has its own rule."""
    return [attribute for attribute, found in project.fact(_faults).items() if found == fault]


def _faults(project: Project) -> dict[Attribute, Fault | None]:
    return {
        attribute: _fault(attribute)
        for attribute in project.fact(inherited)
        if not is_declared(attribute) and attribute.cls not in project.fact(outer_classes)
    }


def _fault(attribute: Attribute) -> Fault | None:
    registry = attribute.project.fact(Registry)
    layers = [item for item in attribute.items if registry.has_weights(item)]
    tensors = [value for value in attribute.values | attribute.items if isinstance(value, Tensor)]
    parameters = [item for item in attribute.items if isinstance(item, Tensor) and item.role == "parameter"]
    plain_tensors = [t for t in tensors if t.role != "parameter" and not (t.shape == "scalar" and t.on_host)]
    has_unknown_layers = any(map(_may_be_layer, attribute.items)) and holds_registered(attribute)
    if not (layers or parameters or plain_tensors or has_unknown_layers):
        if (held := layers_in_objects(attribute)) and not captured_by(attribute):
            return _fault_of_holders(attribute, held)
        return "tensors" if _is_multiplied(attribute) else None
    if any(map(attribute.project.classes.is_wrapper, layers)):
        return None  # a module that holds wrappers is not replicated itself
    if _is_made_on_replica(attribute) or owners_of_shared_layers(attribute) or captured_by(attribute):
        return None
    flow = attribute.flow
    if (layers and (flow.calls or flow.gpu_operations)) or (parameters and flow.needs_replica_device):
        is_registered = all(registry.is_registered(item, attribute.cls) for item in (*layers, *parameters))
        if not is_registered or not holds_registered(attribute):
            return "unregistered"
        return "layer alias" if layers else "parameter alias"
    if has_unknown_layers and flow.calls:
        return "layer alias"
    if not plain_tensors or not flow.needs_replica_device:
        return None
    if any(tensor.role == "trainable" for tensor in plain_tensors) or _is_given_gradients(attribute):
        return "trainable"
    if not attribute.items:
        return "tensor"
    return "parameter alias" if holds_only_registered(attribute) else "tensors"


def _fault_of_holders(attribute: Attribute, layers: list[Value]) -> Fault | None:
    if any(map(attribute.project.classes.is_wrapper, layers)) or _is_made_on_replica(attribute):
        return None
    is_registered = all(attribute.project.fact(Registry).is_registered(it, attribute.cls) for it in layers)
    return "layer alias" if is_registered else "unregistered"


def _is_made_on_replica(attribute: Attribute) -> bool:
    """Whether the attribute's module, or everything in the attribute, is created during `forward`."""
    project = attribute.project
    builders = project.calls.constructions(attribute.cls)
    items = written_items(attribute) if attribute.mutations else []
    return any(nodes and all(runs_on_replica(project, it) for it in nodes) for nodes in (builders, items))


def is_needed_on_cpu(attribute: Attribute) -> bool:
    """Whether code after `__init__` needs the tensor on the CPU, as NumPy does. A buffer would be moved."""
    later = (n for n in attribute.all_accesses if not is_constructor(method_around(n)))
    is_moved = any(
        isinstance(value, Tensor) and not value.on_host for value in attribute.values | attribute.items
    )
    return (
        not is_moved and Flow(attribute.project, [node for node in later if is_load(node)], True).needs_host
    )


def _may_be_layer(value: Value) -> bool:
    return value == UNKNOWN or (isinstance(value, External) and "()." in value.name)


def _is_multiplied(attribute: Attribute) -> bool:
    """Whether an argument of unknown type is used in a matrix operation, like a tensor."""
    values = [value for value in map(assigned_value, attribute.stores) if isinstance(value, ast.Name)]
    if attribute.values - {NONE} != {UNKNOWN} or len(values) < len(attribute.stores):
        return False
    if any(map(_is_spread, attribute.reads)):
        return False  # options such as the stride
    return any(
        _MATRIX_OPERATION.fullmatch(last_name(node.func))
        if isinstance(node, ast.Call)
        else isinstance(getattr(node, "op", None), ast.MatMult)
        for node in attribute.flow.gpu_operations
    )


def _is_spread(node: ast.AST) -> bool:
    """Matches `**self.options` and `**self.options[level]`."""
    while isinstance(outer := parent(node), ast.Subscript):
        node = outer
    return isinstance(outer, ast.keyword) and outer.arg is None


def _is_given_gradients(attribute: Attribute) -> bool:
    """Whether `requires_grad` is switched on after the tensor was made."""
    values = [value for store in attribute.stores if (value := assigned_value(store))]
    spellings = {text(node) for node in (*attribute.stores, *values, *written_items(attribute))}
    for method in {method_around(node) or node for node in attribute.all_accesses}:
        for member in within(method, ast.Attribute):
            call = call_of(member)
            switch = argument(call, 0) if call else assigned_value(member)
            is_switch = member.attr == "requires_grad_" or (
                member.attr == "requires_grad" and switch is not None
            )
            if is_switch and not is_constant(switch, False) and spellings & _spellings(member.value):
                return True
    return False


def _spellings(node: ast.expr) -> set[str]:
    """A tensor's source text, and that of each container that it is taken from."""
    if isinstance(node, ast.Subscript):
        return {text(node), *_spellings(node.value)}
    loops = map(parent, scopes.bindings(node)) if isinstance(node, ast.Name) else ()
    return {text(node), *(text(loop.iter) for loop in loops if isinstance(loop, ast.For))}

"""Sorts the attributes that a replica inherits by what is wrong with them. Each has at most one fault."""

import ast
from typing import Literal

from codemods.analysis import scopes
from codemods.analysis.attributes import Attribute, inherited
from codemods.analysis.classes import is_self, method_around
from codemods.analysis.flow import Flow
from codemods.analysis.project import Project
from codemods.analysis.registry import REGISTERING, Registry
from codemods.analysis.syntax import (
    ancestors,
    argument,
    assigned_value,
    call_of,
    is_constant,
    is_load,
    last_name,
    parent,
    root_of,
    text,
    within,
)
from codemods.analysis.values import UNKNOWN, Container, External, Tensor, Value
from codemods.analysis.wrapping import outer_classes
from codemods.rules.replication.captures import captured_by, lenders
from codemods.rules.replication.declaring import is_declared

Fault = Literal["unregistered", "trainable", "layer alias", "parameter alias", "tensors", "tensor"]
_REGISTERS = (*REGISTERING, "ModuleList", "ModuleDict", "Sequential", "ParameterList", "ParameterDict")


def with_fault(project: Project, fault: Fault) -> list[Attribute]:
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
    loose = [t for t in tensors if t.role != "parameter" and not (t.shape == "scalar" and t.on_host)]
    has_unknown_layers = any(map(_may_be_layer, attribute.items)) and _holds_members(attribute)
    if not (layers or parameters or loose or has_unknown_layers):
        return None
    if _is_made_on_replica(attribute) or lenders(attribute) or captured_by(attribute):
        return None
    flow = attribute.flow
    if (layers and flow.calls) or (parameters and flow.must_be_placed):
        if not all(registry.is_registered(item, attribute.cls) for item in (*layers, *parameters)):
            return "unregistered"
        return "layer alias" if layers else "parameter alias"
    if has_unknown_layers and flow.calls:
        return "layer alias"
    if not loose or not flow.must_be_placed:
        return None
    if any(tensor.role == "trainable" for tensor in loose) or _is_given_gradients(attribute):
        return "trainable"
    if not any(isinstance(value, Container) for value in attribute.values):
        return "tensor"
    return "parameter alias" if own_members(attribute) else "tensors"


def _is_made_on_replica(attribute: Attribute) -> bool:
    """Whether its whole module, or all that it holds, is made while `forward` runs."""
    classes, calls = attribute.project.classes, attribute.project.calls
    builders = [
        call for method in classes.methods(attribute.cls, "__init__") for call, _ in calls.callers(method)
    ]
    return any(
        nodes and all(map(calls.runs_on_replica, nodes)) for nodes in (builders, written_items(attribute))
    )


def is_needed_on_host(attribute: Attribute) -> bool:
    """A buffer follows `cuda()`, which NumPy code that runs after the constructor would not expect."""
    later = (n for n in attribute.all_accesses if getattr(method_around(n), "name", "") != "__init__")
    return Flow(attribute.project, [node for node in later if is_load(node)], on_host=True).needs_host


def _may_be_layer(value: Value) -> bool:
    return value == UNKNOWN or (isinstance(value, External) and "()." in value.name)


def written_items(attribute: Attribute) -> list[ast.expr]:
    """The expressions that its containers are filled with, one item or several at a time."""
    contents = attribute.project.containers.contents
    makers = [value.node for value in attribute.values if isinstance(value, Container)]
    nodes = (node for maker in makers for group in contents(maker) for node in group)
    return [assigned_value(node) or node if isinstance(node, ast.Subscript) else node for node in nodes]


def own_members(attribute: Attribute) -> bool:
    """Whether all that it holds is taken from `self`, and so was registered before."""
    items = written_items(attribute)
    return bool(items) and all(_is_member(item) for item in items)


def _is_member(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        is_lookup = last_name(node.func) == "getattr" and bool(node.args) and is_self(root_of(node.args[0]))
        return is_lookup or (
            last_name(node.func).endswith(("parameters", "children", "modules")) and is_self(root_of(node))
        )
    return is_self(root_of(node))


def _holds_members(attribute: Attribute) -> bool:
    """For items that cannot be inferred: whether they come from `self`, or are registered somewhere."""
    items = written_items(attribute)
    if any(map(_is_member, items)):
        return True
    mentions: list[ast.expr] = [*attribute.accesses]
    for item in items:
        bindings = scopes.bindings(item) if isinstance(item, ast.Name) else []
        mentions += [
            use for binding in bindings if isinstance(binding, ast.Name) for use in scopes.uses(binding)
        ]
    calls = (outer for node in mentions for outer in ancestors(node) if isinstance(outer, ast.Call))
    return any(last_name(call.func) in _REGISTERS for call in calls)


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
    """A tensor as it is written, and the container that it is taken from."""
    if isinstance(node, ast.Subscript):
        return {text(node), *_spellings(node.value)}
    loops = map(parent, scopes.bindings(node)) if isinstance(node, ast.Name) else ()
    return {text(node), *(text(loop.iter) for loop in loops if isinstance(loop, ast.For))}

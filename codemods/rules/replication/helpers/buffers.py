"""Chooses the fix for a plain tensor: make it a buffer, or move it where `forward` uses it."""

import ast

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Tensor
from codemods.analysis.pytorch import whole_models
from codemods.analysis.pytorch.inherited_attributes import Attribute
from codemods.analysis.pytorch.tensor_flow import Flow
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import call_of, parent
from codemods.editing.edits import Code, Edit, Fix, Part, fix
from codemods.rules.base import Diagnosis
from codemods.rules.replication.helpers.attribute_faults import is_needed_on_cpu
from codemods.rules.replication.helpers.replica_device import move_to_replica

_BUFFER_RISKS = {
    whole_models.downcast: "would be cast with the model",
    whole_models.with_rewritten_buffers: "would be overwritten by the loop over `buffers()`",
    whole_models.scripted: "would enter the checkpoints of the scripted model",
}


def register_buffer(instance: Part, name: Part, tensor: Part) -> Code:
    """The buffer is non-persistent, so that checkpoints keep their keys."""
    return instance, ".register_buffer(", name, ", ", tensor, ", persistent=False)"


def buffer_or_move(attribute: Attribute, problem: str, remedy: str, as_buffer: Fix | None) -> Diagnosis:
    """Proposes `as_buffer`, unless a buffer would change results on one device.

    The second choice is to move the tensor at each use, which costs a copy in every step.
    """
    as_buffer = None if is_needed_on_cpu(attribute) else as_buffer
    risk = _risk(attribute)
    if as_buffer and not risk:
        return Diagnosis(attribute.place, f"{problem}; {remedy}", as_buffer)
    if edits := _moved_where_used(attribute):
        return Diagnosis(attribute.place, f"{problem}; the fix moves it where `forward` uses it", fix(*edits))
    message = f"{problem}; move it where `forward` uses it, with `.to(x.device)`"
    if as_buffer is None:
        return Diagnosis(attribute.place, message)
    return Diagnosis(attribute.place, f"{message}: as a buffer it {risk}", fix(*as_buffer.edits, safe=False))


def risk_in_class(project: Project, cls: ast.ClassDef) -> str:
    """How the project would change any new buffer of this class, as a clause. Empty if it would not."""
    return next((risk for fact, risk in _BUFFER_RISKS.items() if cls in project.fact(fact)), "")


def _risk(attribute: Attribute) -> str:
    if attribute.is_on_host and all(_is_moved(attribute.project, m) for m in attribute.flow.gpu_operations):
        return "would leave the CPU, where the code expects it"
    return risk_in_class(attribute.project, attribute.cls)


def _is_moved(project: Project, result: ast.expr) -> bool:
    """Whether a result is moved to a GPU afterwards, and so is computed on the CPU on purpose."""
    for node in project.containers.references(result):
        while isinstance(method := parent(node), ast.Attribute) and (call := call_of(method)):
            if method.attr in ("to", "cuda") and torch_api.moves(method.attr, call):
                return True
            node = call
    return False


def _moved_where_used(attribute: Attribute) -> list[Edit]:
    project, edits = attribute.project, list[Edit]()
    queue = list[ast.expr](attribute.reads)
    for read in queue:
        flow = Flow(project, [read], attribute.is_on_host)
        if not flow.needs_replica_device:
            continue
        if all(isinstance(value, Tensor) for value in project.infer(read)):
            if (found := move_to_replica(project, read, flow)) is None:
                return []
            edits += found
        elif items := _items(read):
            queue += [item for item in items if item not in queue]
        else:
            return []
    return edits


def _items(collection: ast.expr) -> list[ast.expr]:
    """The expressions that take an item from a collection, by index or in a loop."""
    match outer := parent(collection):
        case ast.Subscript(value=value, ctx=ast.Load()) if value is collection:
            return [outer]
        case ast.For(target=ast.Name() as item) | ast.comprehension(target=ast.Name() as item):
            return list(scopes.uses(item))
    return []

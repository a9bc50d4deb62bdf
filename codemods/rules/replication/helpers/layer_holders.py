"""Plain objects that hold layers which `forward` calls, such as the nodes of a graph."""

import ast

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.unpacking import fields
from codemods.analysis.inference.values import NOTHING, Instance, Value, Values
from codemods.analysis.pytorch.inherited_attributes import Attribute
from codemods.analysis.pytorch.registry import Registry
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.source.syntax import is_load, last_name
from codemods.rules.replication.helpers.named_tuples import opaque_type


def _holders(attribute: Attribute) -> list[Instance]:
    objects = (it for it in attribute.values | attribute.items if isinstance(it, Instance) and it.call)
    return [it for it in objects if opaque_type(attribute.project, it)]


def _field_names(project: Project, holder: Instance) -> set[str]:
    lineage = project.classes.mro(holder.cls)
    stored = {it.attr for cls in lineage for it in project.classes.accesses(cls) if not is_load(it)}
    return stored | {last_name(field.target) for cls in lineage for field in fields(cls)}


def _held(project: Project, holder: Instance, name: str) -> Values:
    return project.containers.leaves(project.members.of(holder, name))


def layers_in_objects(attribute: Attribute) -> list[Value]:
    """The layers with weights that an attribute's objects hold, in fields that a replica reads."""
    project, found = attribute.project, NOTHING
    for holder in _holders(attribute):
        for name in sorted(_field_names(project, holder)):
            layers = frozenset(filter(project.fact(Registry).has_weights, _held(project, holder, name)))
            reads = (it for it in project.attributes(name) if is_load(it)) if layers else ()
            if any(_is_read_on_replica(attribute, holder, it) for it in reads):
                found |= layers
    return list(found)


def _is_read_on_replica(attribute: Attribute, holder: Instance, read: ast.Attribute) -> bool:
    project = attribute.project
    owners = project.infer(read.value) if runs_on_replica(project, read) else ()
    return any(isinstance(it, Instance) and it.cls in project.classes.mro(holder.cls) for it in owners)


def can_be_copied(attribute: Attribute) -> bool:
    """Whether a replica can copy the objects: they hold their layers directly, and not each other."""
    project, registry = attribute.project, attribute.project.fact(Registry)
    for holder in _holders(attribute):
        names = _field_names(project, holder)
        if any(project.classes.members(holder.cls, name) for name in ("__slots__", "__getattr__")):
            return False
        held = NOTHING.union(*(_held(project, holder, name) for name in names))
        direct = NOTHING.union(*(project.members.of(holder, name) for name in names))
        is_linked = any(isinstance(it, Instance) and not project.classes.is_layer(it) for it in held)
        is_written = any(
            not is_load(it) and runs_on_replica(project, it) for it in project.attributes(*names)
        )
        if (
            is_linked
            or is_written
            or (any(map(registry.has_weights, held)) and not any(map(project.classes.is_layer, direct)))
        ):
            return False
    return True

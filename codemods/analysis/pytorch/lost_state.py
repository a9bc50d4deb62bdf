"""Attributes that `forward` sets on a replica, which DataParallel then throws away.

self.attention = scores    # in forward
plot(net.attention)        # outside: it still has the value from before
"""

import ast
from dataclasses import dataclass

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import is_constructor, method_around, own_attribute
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import UNKNOWN, Container, Instance, Tensor
from codemods.analysis.pytorch.device_moves import is_moved_back, stores_moved_tensor
from codemods.analysis.pytorch.inherited_attributes import Attribute, all_attributes, is_set_before
from codemods.analysis.pytorch.registry import Registry
from codemods.analysis.pytorch.wrappers import wrapped_values, wraps
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    ancestors,
    assigned_value,
    conditions,
    function_of,
    inside,
    is_load,
    is_main_guard,
    last_name,
    module_of,
    parent,
    root_of,
    within,
)


@dataclass(frozen=True)
class LostState:
    attribute: Attribute
    store: ast.Attribute
    read: ast.Attribute
    is_read_outside: bool
    """Whether code outside `forward` reads it. If not, the next `forward` does, as with a counter."""

    @property
    def cls(self) -> ast.ClassDef:
        return self.attribute.cls


def lost_state(project: Project) -> list[LostState]:
    found = []
    for attribute in project.fact(all_attributes):
        writes = [n for n in attribute.on_replica if isinstance(n.ctx, ast.Store) and _is_lost(attribute, n)]
        if not writes:
            continue
        outside = (
            n for n in attribute.all_accesses if is_load(n) and _reads_afterwards(attribute, n, writes)
        )
        if read := next(outside, None):
            found.append(LostState(attribute, writes[0], read, True))
        elif carried := next(filter(None, (_carried(attribute, write) for write in writes)), None):
            found.append(LostState(attribute, *carried, False))
    return found


def _is_lost(attribute: Attribute, store: ast.Attribute) -> bool:
    """Whether an assignment gives the replica a new value. In-place changes and device moves do not."""
    if isinstance(parent(store), ast.AugAssign):  # in place, for a tensor or a list
        is_plain = bool(attribute.stores) and not attribute.is_registered
        return is_plain and not any(isinstance(value, Tensor | Container) for value in attribute.values)
    value = assigned_value(store)
    earlier = [node for node in within(value, ast.Attribute) if node in attribute.accesses] if value else []
    return not any(map(is_moved_back, earlier)) and not (earlier and stores_moved_tensor(store))


def _reads_afterwards(attribute: Attribute, read: ast.Attribute, writes: list[ast.Attribute]) -> bool:
    """Whether a read outside `forward` expects the value that one of these writes stored."""
    if read in attribute.on_replica or is_moved_back(read) or is_set_before(read, attribute.stores):
        return False
    if not own_attribute(read):
        is_demonstration = any(map(is_main_guard, ancestors(read))) and module_of(read) is module_of(
            attribute.cls
        )
        return not is_demonstration or any(
            module_of(wrap) is module_of(read) for wrap in attribute.project.fact(wraps)
        )
    method = method_around(read)
    if method is None or method.name in ("__init__", "__repr__", "extra_repr"):
        return False
    calls = attribute.project.calls
    reached = calls.reach([method])
    if any(function_of(write) in reached for write in writes):
        return False  # it computes the state for itself
    callers = [function_of(call) for call in calls.calls_of(method)]
    return not callers or not all(map(is_constructor, callers))


def _carried(attribute: Attribute, store: ast.Attribute) -> tuple[ast.Attribute, ast.Attribute] | None:
    """The store and its read, if the stored value depends on the one from the previous `forward`."""
    if isinstance(parent(store), ast.AugAssign):
        return (store, store) if store in attribute.reads else None
    row = parent(store)
    value = assigned_value(store) or (assigned_value(row) if isinstance(row, ast.Tuple) else None)
    if attribute.is_registered and any(
        holds and last_name(test) == "training" for test, holds in conditions(store)
    ):
        later = (node for node in attribute.reads if not inside(node, parent(store)))
        if read := next(later, None):  # as running statistics are, in evaluation
            return store, read
    parts = [value, *computed_from(value)] if value and attribute.is_registered else filter(None, [value])
    reads = [node for part in parts for node in within(part, ast.Attribute) if node in attribute.reads]
    is_converted = (
        bool(reads) and isinstance(value, ast.Call) and root_of(value) is reads[0].value and not value.args
    )
    is_cached = any(node in attribute.reads for test, _ in conditions(store) for node in ast.walk(test))
    return (store, reads[0]) if reads and not is_converted and not is_cached else None


def computed_from(value: ast.expr) -> list[ast.expr]:
    """What the local variables in an expression are assigned."""
    variables = (it for name in within(value, ast.Name) for it in scopes.bindings(name) if function_of(it))
    return list(filter(None, map(assigned_value, variables)))


def may_be_replicated(project: Project, cls: ast.ClassDef) -> bool:
    """Whether a class can be inside a wrapper. True in a library without wraps, whose users add those."""
    held = project.fact(_wrapped_classes)
    return held is None or not held.isdisjoint(project.classes.family(cls))


def _wrapped_classes(project: Project) -> set[ast.ClassDef] | None:
    """The classes inside the project's wrappers; None if these can be any."""
    if not project.fact(wraps):
        return set() if any(project.references_to(torch_api.DISTRIBUTED)) else None
    below = project.fact(Registry).below(project.fact(wrapped_values))
    return None if UNKNOWN in below else {value.cls for value in below if isinstance(value, Instance)}

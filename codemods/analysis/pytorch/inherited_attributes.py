"""The plain attributes that a replica shares with its original module, and that `forward` reads.

self.mask = torch.ones(3).cuda()    # in __init__: no buffer, so it stays on the first GPU
return x * self.mask                # in forward
"""

import ast
import re
from dataclasses import dataclass
from functools import cached_property, partial

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import is_constructor, own_attribute
from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import NOTHING, Container, Instance, Plain, Stream, Tensor, Values
from codemods.analysis.pytorch.device_moves import changes_default_device, is_moved_back, stores_moved_tensor
from codemods.analysis.pytorch.replicas import replica_functions, runs_on_replica
from codemods.analysis.pytorch.tensor_flow import Flow
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    assigned_value,
    call_of,
    conditions,
    function_of,
    is_load,
    last_name,
    parent,
    start,
    string,
    text,
    within,
)


@dataclass(eq=False)
class Attribute:
    """One attribute of a module class, with its uses in the whole hierarchy."""

    project: Project
    cls: ast.ClassDef
    """The first class in its hierarchy that sets it."""
    name: str
    accesses: list[ast.Attribute]
    """Each `self.name`, and each `other.name` that is assigned to or is read on a replica."""
    is_registered: bool
    """Whether `register_buffer` or `register_parameter` is called with its name."""

    @cached_property
    def on_replica(self) -> list[ast.Attribute]:
        """The accesses that a replica runs. `__init__` is left out: there `self` is a new module."""
        reached = filter(partial(runs_on_replica, self.project), self.accesses)
        return [node for node in reached if not is_constructor(function_of(node))]

    @cached_property
    def all_accesses(self) -> list[ast.Attribute]:
        """`accesses`, and every other `other.name`. These are costly to find."""
        family = self.project.classes.family(self.cls)
        others = (node for node in self.project.attributes(self.name) if last_name(node.value) != "self")
        own = (node for node in others if _classes_of(self.project, node.value).intersection(family))
        return list(dict.fromkeys((*self.accesses, *own)))

    @property
    def is_used(self) -> bool:
        """Whether a replica uses it. An attribute named `forward` counts, since torch calls it."""
        return bool(self.on_replica) or self.name == "forward"

    @cached_property
    def stores(self) -> list[ast.Attribute]:
        """The assignments that a replica can inherit."""
        every = [node for node in self.accesses if isinstance(node.ctx, ast.Store)]
        return [node for node in every if node not in self.on_replica]

    @cached_property
    def values(self) -> Values:
        classes = self.project.classes
        lasting = classes.lasting_stores(classes.family(self.cls), self.name)
        return self.project.inference.union(s for s in self.stores if s in lasting or not own_attribute(s))

    @cached_property
    def items(self) -> Values:
        """What its lists, tuples and dicts hold, at any depth."""
        if any(map(call_of, self.on_replica)):
            return NOTHING  # it is called, so it is no container
        return self.project.containers.leaves(
            frozenset(v for v in self.values if isinstance(v, Container | Stream))
        )

    @cached_property
    def reads(self) -> list[ast.Attribute]:
        """The reads on a replica that can see the original's value."""
        written = [node for node in self.on_replica if isinstance(node.ctx, ast.Store)]
        if any(map(is_moved_back, self.on_replica)) or any(
            stores_moved_tensor(s) or self._is_fresh(s) for s in written
        ):
            return []
        read = (node for node in self.on_replica if is_load(node) or isinstance(parent(node), ast.AugAssign))
        return [
            node for node in read if not is_set_before(node, written) and not self._is_checked(node, written)
        ]

    def _is_checked(self, read: ast.Attribute, written: list[ast.Attribute]) -> bool:
        """Whether a read is guarded by a test of its type or device, and `forward` can replace it."""
        tests = (test for test, holds in conditions(read) if holds) if written else ()
        sides = (
            side for test in tests for it in within(test, ast.Compare) for side in (it.left, *it.comparators)
        )
        return any(
            re.fullmatch(rf"\w+\.{self.name}(\.data)?\.(type\(\)|device)", text(side)) for side in sides
        )

    def _is_fresh(self, store: ast.Attribute) -> bool:
        """Whether this assignment in `forward` always runs before the attribute is read."""
        earlier = (node for node in self.on_replica if function_of(node) is function_of(store))
        value = assigned_value(store)
        if not own_attribute(store):
            return True  # a parent module sets it on each replica
        if value is None or conditions(store):
            return False
        return all(
            start(node) > start(store) and node not in within(value, ast.Attribute)
            for node in earlier
            if node is not store
        )

    @cached_property
    def is_on_host(self) -> bool:
        tensors = [value for value in self.values | self.items if isinstance(value, Tensor)]
        on_host = bool(tensors) and all(map(_stays_on_host, tensors))
        return on_host and not self.project.fact(changes_default_device)

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.project, self.reads, self.is_on_host)

    @cached_property
    def mutations(self) -> list[ast.Attribute]:
        """The uses that change its container in place."""
        if not any(isinstance(value, Container) for value in self.values):
            return []
        return [node for node in self.accesses if mutation(node)]

    @property
    def place(self) -> ast.Attribute:
        """The assignment to report: the first whose value is not a placeholder such as None."""
        filled = (s for s in self.stores if not all(isinstance(v, Plain) for v in self.project.infer(s)))
        return next(filled, self.stores[0])


def _stays_on_host(tensor: Tensor) -> bool:
    return tensor.on_host and tensor.role == "constant"


def is_set_before(read: ast.Attribute, stores: list[ast.Attribute]) -> bool:
    """Whether one of these assignments surely runs before a read, in the same function."""
    function = function_of(read)
    beside = [s for s in stores if function_of(s) is function and not isinstance(parent(s), ast.AugAssign)]
    return (
        bool(beside) and not isinstance(function, ast.Lambda) and scopes.reaching(read, beside, function)[1]
    )


def all_attributes(project: Project) -> list[Attribute]:
    """Each attribute of a module class that is set by assignment."""
    classes, found = project.classes, []
    foreign = _foreign_accesses(project)
    for cls in classes.modules:
        family, bases = classes.family(cls), classes.mro(cls)[1:]
        calls = classes.registrations(family, "register_buffer", "register_parameter")
        registered = {string(call.args[0]) for call in calls if call.args}
        registered.update(*map(torch_api.own_buffers, classes.external_bases(cls)))
        for name in dict.fromkeys(node.attr for node in classes.accesses(cls)):
            others = [node for owner in family for node in foreign.get((owner, name), ())]
            is_own = bool(classes.stores([cls], name))
            is_set_from_outside = (
                bool(others) and not classes.stores(family, name) and not classes.members(cls, name)
            )
            if (is_own or is_set_from_outside) and not classes.stores(bases, name):
                own = classes.family_accesses(cls, name)
                found.append(
                    Attribute(project, cls, name, [*own, *dict.fromkeys(others)], name in registered)
                )
    return found


def _foreign_accesses(project: Project) -> dict[tuple[ast.ClassDef, str], list[ast.Attribute]]:
    """By class and name, each `other.name` that is set anywhere or read on a replica."""
    classes = project.classes
    names = {node.attr for cls in classes.modules for node in classes.accesses(cls)} - {"weight", "bias"}
    stores = (
        node
        for module in project.modules
        for name in sorted(names.intersection(module.attributes))
        for node in module.attributes[name]
        if not is_load(node)
    )
    reads = (node for function in project.fact(replica_functions) for node in within(function, ast.Attribute))
    found: dict[tuple[ast.ClassDef, str], list[ast.Attribute]] = {}
    for node in dict.fromkeys((*stores, *reads)):
        if node.attr in names and last_name(node.value) != "self":
            for cls in _classes_of(project, node.value):
                found.setdefault((cls, node.attr), []).append(node)
    return found


def _classes_of(project: Project, owner: ast.expr) -> set[ast.ClassDef]:
    return {value.cls for value in project.infer(owner) if isinstance(value, Instance)}


def inherited(project: Project) -> list[Attribute]:
    """The attributes that are set outside `forward`, to more than plain data, and read inside it."""
    candidates = (
        attribute
        for attribute in project.fact(all_attributes)
        if attribute.is_used and attribute.stores and not attribute.is_registered
    )
    return [
        attribute
        for attribute in candidates
        if not all(isinstance(v, Plain) or project.classes.is_layer(v) for v in attribute.values)
        and (attribute.reads or attribute.name == "forward")
    ]

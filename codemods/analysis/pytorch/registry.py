"""Which layers and parameters a module registers. DataParallel copies only those to its replicas.

self.head = nn.Linear(4, 2)        # registered
self.heads = [nn.Linear(4, 2)]     # not registered
"""

import ast

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import is_self
from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import NOTHING, Instance, Made, Tensor, Value, Values, one
from codemods.analysis.source.syntax import last_name, within

_HOLDERS = torch_api.LAYER_CONTAINERS | torch_api.PARAMETER_CONTAINERS
REGISTERING = ("add_module", "register_module", "register_parameter", "setattr", "__setattr__")


class Registry:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._members: dict[ast.ClassDef, Values] = {}

    def _own(self, cls: ast.ClassDef) -> Values:
        """What the methods of a class register, without its bases and subclasses."""
        if cls not in self._members:
            project = self._project
            stores = [node for node in project.classes.accesses(cls) if isinstance(node.ctx, ast.Store)]
            calls = (call for call in within(cls, ast.Call) if last_name(call.func) in REGISTERING)
            given = [call.args[-1] for call in calls if call.args]
            values = project.inference.union([*stores, *given])
            self._members[cls] = frozenset(filter(self._can_be_registered, values))
        return self._members[cls]

    def _can_be_registered(self, value: Value) -> bool:
        return self._project.classes.is_layer(value) or (
            isinstance(value, Tensor) and value.role == "parameter"
        )

    def _parts(self, value: Value) -> Values:
        project = self._project
        if project.classes.is_wrapper(value):
            return project.members.of(value, "module")
        if isinstance(value, Made) and value.name in _HOLDERS:
            return project.containers.leaves(project.containers.item(one(value), None))
        if isinstance(value, Instance):
            classes = project.classes.mro(value.cls) if value.call else project.classes.family(value.cls)
            return NOTHING.union(*map(self._own, classes))
        return NOTHING

    def below(self, values: Values) -> Values:
        """These layers, and all that is registered in them at any depth."""
        return frozenset(reachable(values, self._parts))

    def is_registered(self, value: Value, cls: ast.ClassDef) -> bool:
        """Whether a layer or a parameter is registered, at any depth, in the instances of a class."""
        if isinstance(value, Tensor) and value.maker is None:
            return True  # it was taken from a layer
        if isinstance(value, Made) and value.name == torch_api.MODULE:
            return any(map(is_self, ast.walk(value.call)))  # it was listed by `children()`
        return value in self.below(one(Instance(cls)))

    def has_weights(self, value: Value) -> bool:
        """Whether a value is a layer with parameters or buffers, at any depth."""
        return self._project.classes.is_layer(value) and any(
            map(self._has_own_tensors, self.below(one(value)))
        )

    def _has_own_tensors(self, value: Value) -> bool:
        classes = self._project.classes
        if isinstance(value, Instance):
            bases = classes.external_bases(value.cls) - {torch_api.MODULE, "object"}
            buffers = classes.registrations(classes.mro(value.cls), "register_buffer")
            return bool(buffers) or any(torch_api.is_layer(b) and torch_api.has_weights(b) for b in bases)
        if isinstance(value, Made):
            return torch_api.is_layer(value.name) and torch_api.has_weights(value.name)
        return isinstance(value, Tensor)

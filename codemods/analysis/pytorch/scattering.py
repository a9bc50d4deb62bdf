"""Where DataParallel scatters a batch, and which code then runs on the chunks.

model = nn.DataParallel(Net())
model(images)    # `Net.forward` gets a chunk of `images`
"""

import ast
from dataclasses import dataclass
from functools import cached_property

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import is_constructor
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Instance, Made, Value, Values
from codemods.analysis.pytorch.registry import Registry
from codemods.analysis.pytorch.wrappers import wrapper_uses, wraps
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Callable,
    Def,
    argument,
    call_of,
    call_taking,
    function_of,
    is_constant,
    last_name,
    parent,
    within,
)

_OVERRIDABLE = ("forward", "__call__", "scatter", "parallel_apply", "gather")


@dataclass(frozen=True)
class Split:
    """A wrapper with torch's own `scatter` and `gather`."""

    models: Values
    forwards: tuple[Def, ...]
    """The `forward` methods of those models, where the project defines them."""
    is_along_rows: bool
    """Whether it scatters along dimension 0."""


class Scattering:
    def __init__(self, project: Project) -> None:
        self._project = project

    @cached_property
    def splits(self) -> dict[ast.Call, Split]:
        """The Split of each wrap. Wrappers on one GPU, or that override torch's methods, are left out."""
        project, found = self._project, {}
        for wrap, wrapped in project.fact(wraps).items():
            if any(map(self._overrides_torch, project.infer(wrap))) or _lists_one_gpu(wrap):
                continue
            if _is_customised(project, wrap):
                continue
            models = frozenset(it for it in project.infer(wrapped) if not project.classes.is_wrapper(it))
            classes = sorted({it.cls for it in models if isinstance(it, Instance)}, key=lambda cls: cls.name)
            forwards = dict.fromkeys(m for cls in classes for m in project.classes.methods(cls, "forward"))
            dim = argument(wrap, 3, "dim")
            found[wrap] = Split(models, tuple(forwards), dim is None or is_constant(dim, 0))
        return found

    def _overrides_torch(self, wrapper: Value) -> bool:
        if isinstance(wrapper, Instance):
            return any(self._project.classes.methods(wrapper.cls, name) for name in _OVERRIDABLE)
        plain = torch_api.WRAPPERS - {torch_api.SYNCHRONIZED}
        return not isinstance(wrapper, Made) or wrapper.name not in plain

    @cached_property
    def calls(self) -> dict[ast.Call, Split]:
        """The calls of a wrapper, if every wrapper that they can reach is among the `splits`."""
        project, found = self._project, {}
        for use in project.fact(wrapper_uses) if self.splits else ():
            outer = parent(use)
            call = call_of(outer if isinstance(outer, ast.Attribute) and outer.attr == "forward" else use)
            if call is None:
                continue
            wrappers = filter(project.classes.is_wrapper, project.infer(use))
            made = [it for it in wrappers if getattr(it, "name", "") != torch_api.DISTRIBUTED]
            splits = [self.splits.get(getattr(it, "call", use)) for it in made]  # type: ignore[arg-type]
            if splits and None not in splits:
                known = [split for split in splits if split]
                found[call] = Split(
                    frozenset().union(*(split.models for split in known)),
                    tuple(dict.fromkeys(method for split in known for method in split.forwards)),
                    all(split.is_along_rows for split in known),
                )
        return found

    @cached_property
    def forwards(self) -> list[Def]:
        """The `forward` methods that a wrapper calls directly."""
        return list(dict.fromkeys(method for split in self.splits.values() for method in split.forwards))

    @cached_property
    def inputs(self) -> dict[ast.arg, bool]:
        """The parameters of `forwards`, each with whether every wrapper scatters it along dimension 0."""
        found: dict[ast.arg, bool] = {}
        for split in self.splits.values():
            for method in split.forwards:
                for parameter in (*scopes.parameters(method)[1:], *method.args.kwonlyargs):
                    found[parameter] = found.get(parameter, True) and split.is_along_rows
        return found

    @cached_property
    def layers(self) -> Values:
        """The wrapped models, and all that is registered in them."""
        models = frozenset().union(*(split.models for split in self.splits.values()))
        return self._project.fact(Registry).below(models)

    @cached_property
    def bodies(self) -> set[Callable]:
        """The functions that are known to run on a chunk. `replica_functions` has all that could."""
        reached = self._project.calls.reach(self.forwards)
        return {body for body in reached if isinstance(body, Callable) and not is_constructor(body)}

    def runs_on_chunk(self, node: ast.AST) -> bool:
        return bool(self.splits) and function_of(node) in self.bodies

    def passed_to(self, parameter: ast.arg) -> list[ast.expr]:
        """What the code that runs on a chunk passes to a parameter."""
        callers = self._callers.get(function_of(parameter), ())
        return list(filter(None, (scopes.argument_for(call, parameter, bound) for call, bound in callers)))

    def uses(self, parameter: ast.arg) -> list[ast.Name]:
        """The reads of an input, also in the functions and layers that it is passed to unchanged."""
        found = list(scopes.uses(parameter))
        for use in found:
            call = call_taking(use)
            for receiver in self._project.calls.receivers(use, call) if call else ():
                found += [it for it in scopes.uses(receiver) if it not in found]
        return found

    @cached_property
    def _callers(self) -> dict[Callable | None, list[tuple[ast.Call, bool]]]:
        found: dict[Callable | None, list[tuple[ast.Call, bool]]] = {}
        for body in sorted(self.bodies, key=lambda body: body.lineno):
            for call in within(body, ast.Call):
                for target in self._project.calls.targets(call):
                    found.setdefault(target.node, []).append((call, target.bound))
        return found


def _lists_one_gpu(wrap: ast.Call) -> bool:
    devices = argument(wrap, 1, "device_ids")
    if isinstance(devices, ast.Call) and last_name(devices.func) == "as_listed":
        devices = argument(devices, 0)
    is_listed = isinstance(devices, ast.List | ast.Tuple) and len(devices.elts) == 1
    return is_listed and not within(devices, ast.Starred)  # type: ignore[arg-type]


def _is_customised(project: Project, wrap: ast.Call) -> bool:
    """Whether the code replaces a wrapper's `scatter` or `gather`, as in `net.gather = ...`."""
    stores = (it for it in project.attributes("scatter", "gather") if isinstance(it.ctx, ast.Store))
    return any(getattr(value, "call", None) is wrap for it in stores for value in project.infer(it.value))

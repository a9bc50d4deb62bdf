"""Finds the types in each `torch.save` that `torch.load` rejects by default."""

import ast
import re
from dataclasses import dataclass, field

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.dataflow import follow, origins
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import (
    Class,
    Container,
    Function,
    Instance,
    Made,
    Plain,
    Tensor,
    Value,
)
from codemods.analysis.source.syntax import (
    argument,
    arguments,
    assigned_value,
    function_of,
    is_load,
    is_spread,
    last_name,
    parent,
    returned,
    string,
    text,
)

SavedType = str | ast.ClassDef
"""A dotted name, one of the project's classes, or `NUMPY` for NumPy's arrays and scalars."""
NUMPY = "numpy"
NAMESPACE = "argparse.Namespace"
_PARSES = re.compile(r"(config)?argparse\.Arg\w*Parser\(\)\.parse_args")
# `torch.load` cannot rebuild these even after `add_safe_globals`.
_NEVER_ALLOWED = re.compile(
    r"collections\.de(faultdict|que)|(easydict|omegaconf|yacs|munch)\..*|torch\.optim\.[\w.]+"
)
_TO_PYTHON = ("item", "tolist")
_PLAIN_BASES = frozenset({"object", "abc.ABC", "torch.utils.data.Dataset"})


@dataclass
class Save:
    call: ast.Call
    keys: set[str] | None
    """The keys of the saved dict, or None if something other than a dict is saved."""
    types: set[SavedType] = field(default_factory=set)
    """The classes that `add_safe_globals` can allow."""
    others: set[str] = field(default_factory=set)
    """Descriptions of the contents that need `weights_only=False`."""


def type_name(kind: SavedType) -> str:
    return kind if isinstance(kind, str) else kind.name


def saves(project: Project) -> list[Save]:
    """One `Save` for each object that a call of `torch.save` may be given."""
    found = []
    for call in project.calls_to("torch.save", "ddp_support.save"):
        for source in (it for saved in _saved(project, call) for it in origins(project, saved)):
            values = project.infer(source)
            makers = [it.node for it in values if isinstance(it, Container) and it.kind != "record"]
            for whole in makers or [source]:
                found.append(Save(call, set(_items(project, whole)) if makers else None))
                follow([whole], _Contents(project, found[-1]).of)
    return found


def _saved(project: Project, call: ast.Call) -> list[ast.expr]:
    """The object that a call saves. In a helper such as `save_on_master(*args)`, the callers pass it."""
    function, calls = function_of(call), [call]
    if function and function.args.vararg and not function.args.args and is_spread(call):
        calls = [caller for caller, _ in project.calls.callers(function)]
    return list(filter(None, (argument(it, 0, "obj") for it in calls)))


def _dicts(project: Project, node: ast.expr) -> list[ast.expr]:
    return [it.node for it in project.infer(node) if isinstance(it, Container) and it.kind == "dict"]


def _items(project: Project, maker: ast.expr) -> dict[str, list[ast.expr]]:
    """The values that are stored in a dict under each literal key."""
    pairs: list[tuple[str | None, ast.expr | None]] = []
    if isinstance(maker, ast.Dict):
        pairs += zip(map(string, maker.keys), maker.values, strict=True)
    elif isinstance(maker, ast.Call):
        pairs += [(word.arg, word.value) for word in maker.keywords]
    uses = map(parent, project.containers.references(maker))
    pairs += [
        (string(use.slice), assigned_value(use))
        for use in uses
        if isinstance(use, ast.Subscript) and not is_load(use)
    ]
    found: dict[str, list[ast.expr]] = {}
    for key, value in pairs:
        if key:
            found.setdefault(key, []).extend(filter(None, [value]))
    return found


class _Contents:
    """Walks a saved object, and records the types that it contains in a `Save`."""

    def __init__(self, project: Project, save: Save) -> None:
        self._project, self._save = project, save

    def of(self, node: ast.expr) -> list[ast.expr]:
        """Records the type of one expression, and returns the expressions that it contains or comes from."""
        project = self._project
        if (sources := origins(project, node)) != [node]:
            return sources
        if isinstance(node, ast.Call):
            if last_name(node.func) in (*_TO_PYTHON, "state_dict"):
                return []
            if isinstance(node.func, ast.Name) and node.func.id in ("max", "min"):
                return node.args
            results = [it for f in project.calls.targets(node) for it in returned(f.node)]
            if results and not any(isinstance(it, ast.Tuple) for it in results):
                return results
        if isinstance(node, ast.Subscript) and (dicts := _dicts(project, node.value)):
            # Look the key up here, since inference merges all the values of a dict.
            items = (_items(project, maker).get(string(node.slice) or "", []) for maker in dicts)
            return [value for values in items for value in values]
        values = project.infer(node)
        # For `x.mean()` of an unknown `x`, inference gives both a tensor and an array. That is no proof.
        if Plain("array") in values and not any(isinstance(value, Tensor) for value in values):
            self._save.types.add(NUMPY)
        if (
            isinstance(node, ast.Call)
            and last_name(node.func) == "parse_args"
            and not project.calls.targets(node)
        ):
            self._namespace()
        return [part for value in values for part in self._parts(value, node)]

    def _parts(self, value: Value, node: ast.expr) -> list[ast.expr]:
        project, save = self._project, self._save
        if project.classes.is_wrapper(value):
            save.others.add("a whole model")
        elif isinstance(value, Container):
            return self._collection(value)
        elif isinstance(value, Instance):
            return self._instance(value)
        elif isinstance(value, Function) and not isinstance(node, ast.Call):
            save.others.add(f"the function `{text(node)[:40]}`")
        elif isinstance(value, Made) and value.name in (NAMESPACE, "torch.utils.data.TensorDataset"):
            save.types.add(value.name)
            return [word.value for word in value.call.keywords]
        elif isinstance(value, Made) and _PARSES.fullmatch(value.name):
            self._namespace()
        elif isinstance(value, Made) and value.name == "pathlib.Path":
            save.types.add("pathlib.PosixPath")
        elif isinstance(value, Made) and torch_api.is_layer(value.name):
            save.others.add("a whole model")
        elif isinstance(value, Made) and _NEVER_ALLOWED.fullmatch(value.name):
            save.others.add(f"`{value.name}`")
        return []

    def _namespace(self) -> None:
        self._save.types.add(NAMESPACE)
        for kind in self._project.references_to("pathlib.Path"):
            if isinstance(word := parent(kind), ast.keyword) and word.arg == "type":
                self._save.types.add("pathlib.PosixPath")

    def _collection(self, collection: Container) -> list[ast.expr]:
        project, maker = self._project, collection.node
        if isinstance(maker, ast.Call):
            names = project.names(maker.func)
            self._save.types |= names & {"types.SimpleNamespace"}
            self._save.others |= {f"`{it}`" for it in names if _NEVER_ALLOWED.fullmatch(it)}
            self._save.types |= {it.node for it in project.infer(maker.func) if isinstance(it, Class)}
        single, several = project.containers.contents(maker)
        given = (
            assigned_value(it) if isinstance(getattr(it, "ctx", None), ast.Store) else it for it in single
        )
        return [*filter(None, given), *several]

    def _instance(self, instance: Instance) -> list[ast.expr]:
        classes = self._project.classes
        if classes.is_module(instance.cls):
            self._save.others.add("a whole model")
            return []
        if classes.external_bases(instance.cls) - _PLAIN_BASES:
            self._save.others.add(f"`{instance.cls.name}`")
            return []
        self._save.types.add(instance.cls)
        members = (it for cls in classes.mro(instance.cls) for it in classes.accesses(cls))
        fields = arguments(instance.call) if instance.call and instance.cls.decorator_list else []
        return [
            *fields,
            *filter(None, (assigned_value(it) for it in members if isinstance(it.ctx, ast.Store))),
        ]

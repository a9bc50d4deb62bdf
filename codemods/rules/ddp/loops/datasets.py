"""Finds side effects in `__getitem__`, which go wrong if each rank loads only its chunk.

self.visits[index] += 1
noise = RNG.normal()
"""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.classes import is_constructor, own_attribute
from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import UNKNOWN, Class, Instance
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Callable,
    argument,
    assigned_value,
    call_of,
    call_taking,
    function_of,
    is_constant,
    is_load,
    last_name,
    parent,
    string,
    targets_of,
    text,
    within,
)
from codemods.rules.ddp.edits.rng_states import generator_draws

_HAS_GENERATORS = re.compile(r"(?:import|from) (albumentations|imgaug|monai|batchgenerators)\b")
_CONSUMING = ("append", "add", "extend", "pop", "popleft", "readline")


def has_own_batches(project: Project, loader: ast.Call | ast.ClassDef) -> bool:
    """Whether a loader, or a subclass of torch's, puts its batches together in a way of its own."""
    if isinstance(loader, ast.ClassDef):
        stores = (it for it in within(loader, ast.Attribute) if it.attr == "collate_fn" and not is_load(it))
        return any(stores) or bool(project.classes.methods(loader, "__iter__"))
    classes = [value.node for value in project.infer(loader.func) if isinstance(value, Class)]
    collate = argument(loader, None if classes else 6, "collate_fn")
    is_own = (
        collate is not None and last_name(collate) != "default_collate" and not is_constant(collate, None)
    )
    return is_own or any(has_own_batches(project, cls) for cls in classes)


def effect_of_loading(project: Project, loaders: list[ast.Call]) -> str:
    """Describes the first side effect of these loaders' datasets, or of all if their class is unknown."""
    for module in project.modules:
        if match := _HAS_GENERATORS.search(module.text):
            return f"may draw from a generator that {match[1]} keeps"
    return next(_effects(project, _loading_code(project, loaders)), "")


def _loading_code(project: Project, loaders: list[ast.Call]) -> list[Callable]:
    datasets = [argument(loader, 0, "dataset") for loader in loaders]
    values = [value for it in datasets for value in (project.infer(it) if it else [UNKNOWN])] or [UNKNOWN]
    classes = [value.cls for value in values if isinstance(value, Instance)]
    if not all(isinstance(v, Instance) or getattr(v, "name", "").startswith("torchvision.") for v in values):
        every = (cls for module in project.modules for cls in module.nodes(ast.ClassDef))
        classes = [cls for cls in every if project.classes.methods(cls, "__len__")]
    reached = project.calls.reach(it for cls in classes for it in project.classes.methods(cls, "__getitem__"))
    functions = (it for it in reached if isinstance(it, Callable) and not is_constructor(it))
    return sorted(functions, key=lambda function: (function.lineno, text(function)))


def _effects(project: Project, functions: list[Callable]) -> Iterator[str]:
    for function in functions:
        for node in within(function, ast.Attribute):
            if own_attribute(node) and _is_changed(node):
                yield f"changes `{text(node)}`"
        shared = {name for statement in within(function, ast.Global) for name in statement.names}
        for name in within(function, ast.Name):
            bindings = scopes.bindings(name)
            is_global = bindings and all(isinstance(it, ast.Name) and not function_of(it) for it in bindings)
            if (name.id in shared and not is_load(name)) or (is_global and _is_changed(name)):
                yield f"changes `{name.id}`"
        for call in within(function, ast.Call):
            modes = (string(argument(call, position, "mode")) for position in (0, 1))
            if last_name(call.func).startswith("open") and any(it in ("a", "a+", "ab", "at") for it in modes):
                yield "appends to a file"
            if last_name(call.func) == "get_worker_info":
                yield "depends on its worker's number"
        if any("cuda" in text(call) for call in within(function, ast.Call)):
            yield "uses the GPU, whose generator the ranks share"
    for draw, source in project.fact(generator_draws):
        # A transform is called through a variable, so it is not among the functions.
        owner = function_of(draw)
        may_load = owner in functions or getattr(owner, "name", "__call__") == "__call__"
        if owner and may_load and not _is_made_in(source, owner):
            yield f"draws from `{text(source)}`"


def _is_made_in(generator: ast.expr, function: Callable | None) -> bool:
    """Whether the generator is made anew for each sample, and so gives the same on any rank."""
    bindings = scopes.bindings(generator) if isinstance(generator, ast.Name) else []
    is_local = bool(bindings) and all(
        isinstance(it, ast.Name) and function_of(it) is function for it in bindings
    )
    return isinstance(generator, ast.Call) or (
        is_local and all(isinstance(assigned_value(it), ast.Call) for it in bindings)
    )


def _is_changed(holder: ast.Name | ast.Attribute) -> bool:
    """Whether state is updated or consumed, also through a view. Filling a cache does not count."""
    if not is_load(holder):
        reads = (it for it in ast.walk(parent(holder)) if it is not holder and isinstance(it, type(holder)))
        return bool(mutation(holder)) or any(text(it) == text(holder) for it in reads)
    node: ast.AST = holder
    while isinstance(outer := parent(node), ast.Subscript) and outer.value is node:
        node = outer
    taker = call_taking(node)
    if (last_name(outer) in _CONSUMING and call_of(outer)) or (taker and last_name(taker.func) == "next"):
        return True
    items = targets_of(node) if isinstance(node, ast.Subscript) else []
    uses = [node, *(use for item in items if isinstance(item, ast.Name) for use in scopes.uses(item))]
    return any(getattr(parent(use), "target", None) is use for use in uses)

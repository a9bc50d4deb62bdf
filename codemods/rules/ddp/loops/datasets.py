"""Finds side effects in `__getitem__`, which go wrong if each rank loads only its chunk.

self.visits[index] += 1
noise = RNG.normal()
"""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.classes import class_around, is_constructor, own_attribute
from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.inference.values import UNKNOWN, Class, Instance
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Callable,
    ancestors,
    argument,
    assigned_value,
    call_of,
    call_taking,
    function_of,
    is_constant,
    is_load,
    is_written,
    last_name,
    location,
    parent,
    same,
    statement_of,
    string,
    targets_of,
    text,
    within,
)
from codemods.rules.ddp.edits.rng_states import generator_draws

_HAS_GENERATORS = re.compile(r"(?:import|from) (albumentations|imgaug|monai|batchgenerators)\b")
_GLOBALS = ast.Name | ast.ClassDef
_ABOUT_SAMPLES = re.compile(r"transform(?!er)|augment|pre_?proc|dataset", re.I)
_LOADING = ("__getitem__", "__getitems__")
_CONSUMING = words("append appendleft add extend insert pop popleft remove reverse readline")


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
    loaders_of_samples = (project.classes.methods(cls, name) for cls in classes for name in _LOADING)
    reached = {*project.calls.reach(it for methods in loaders_of_samples for it in methods)}
    reached.update(project.fact(_transforms))
    functions = (it for it in reached if isinstance(it, Callable) and not is_constructor(it))
    return sorted(functions, key=lambda function: (function.lineno, text(function)))


def _transforms(project: Project) -> set[ast.AST]:
    """What a transform may run. It is called through a variable, so no call leads to it."""
    methods: list[Callable] = []
    for cls in (cls for module in project.modules for cls in module.nodes(ast.ClassDef)):
        for method in (it for it in cls.body if isinstance(it, ast.FunctionDef)):
            is_transform = {"__call__": _goes_to_a_dataset, "forward": _is_made_for_samples}.get(method.name)
            if is_transform and any(map(is_transform, project.calls.mentions(cls.name))):
                methods.append(method)
    return {*project.calls.reach(it for it in methods if not project.calls.calls_of(it))}


def _is_made_for_samples(node: ast.expr) -> bool:
    """Whether code stands in a `Compose` or a dataset. That tells a transform from a layer."""
    names = (last_name(it.func) for it in ancestors(node) if isinstance(it, ast.Call))
    cls = class_around(node)
    return "Compose" in names or any(getattr(it, "name", "") in _LOADING for it in (cls.body if cls else ()))


def _goes_to_a_dataset(mention: ast.expr) -> bool:
    made = call_of(mention)
    names = (it for it in (targets_of(made) if made else ()) if isinstance(it, ast.Name))
    holders = [*filter(None, [made]), *(use for name in names for use in scopes.uses(name))]
    lines = (text(it) for it in map(statement_of, holders) if not hasattr(it, "body"))
    return any(map(_is_made_for_samples, holders)) or any(map(_ABOUT_SAMPLES.search, lines))


def _effects(project: Project, functions: list[Callable]) -> Iterator[str]:
    editors = [it for it in functions if any(map(_edits_in_place, scopes.parameters(it)))]
    for function in functions:
        if getattr(function, "name", "") == "__getitems__":
            yield "happens in `__getitems__`, which may pad or mix the samples"
        for node in filter(own_attribute, within(function, ast.Attribute)):
            if (_is_changed(node) and not _is_reset(node)) or _is_edited_by(project, node, editors):
                yield f"changes `{text(node)}`"
            if _is_filled(node) and (read := _read_by_the_script(project, node, functions)):
                yield f"sets `{text(node)}`, which {location(read)} reads"
        shared = {name for it in within(function, ast.Global) for name in it.names}
        shared |= {name for it in within(function, ast.Nonlocal) for name in it.names}
        for name in within(function, ast.Name):
            bindings = scopes.bindings(name)
            is_global = bindings and all(isinstance(it, _GLOBALS) and not function_of(it) for it in bindings)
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
    outer, taker = parent(item := _item_of(holder)), call_taking(item)
    if (last_name(outer) in _CONSUMING and call_of(outer)) or (taker and last_name(taker.func) == "next"):
        return True
    return (not _is_filled(holder) and is_written(item)) or any(map(is_written, _views(holder)[1:]))


def _is_reset(holder: ast.Attribute) -> bool:
    """Whether each call begins with `self.steps = []` or the like, so that nothing adds up."""
    function = function_of(holder)
    first = next(it for it in within(function or holder, ast.Attribute) if same(it, holder))
    is_new = isinstance(assigned_value(first), ast.List | ast.Dict | ast.Constant)
    return is_new and parent(statement_of(first)) is function


def _item_of(holder: ast.expr) -> ast.expr:
    """`self.table.rows[i][0]` for its `self.table`."""
    outer = parent(holder)
    is_part = (
        isinstance(outer, ast.Subscript | ast.Attribute) and outer.value is holder and not call_of(outer)
    )
    return _item_of(outer) if is_part and isinstance(outer, ast.expr) else holder


def _views(holder: ast.expr) -> list[ast.expr]:
    """An item of stored data, and the uses of the variables that it is assigned to."""
    item = _item_of(holder)
    names = (it for it in targets_of(item) if isinstance(it, ast.Name) and isinstance(item, ast.Subscript))
    return [item, *(use for name in names for use in scopes.uses(name))]


def _is_filled(holder: ast.expr) -> bool:
    """`self.cache[i] = x` or `self.last = x`."""
    item = _item_of(holder)
    return isinstance(getattr(item, "ctx", None), ast.Store) and not isinstance(parent(item), ast.AugAssign)


def _edits_in_place(parameter: ast.arg) -> bool:
    return any(map(is_written, scopes.uses(parameter)))


def _is_edited_by(project: Project, holder: ast.Attribute, editors: list[Callable]) -> bool:
    """Whether a stored item is passed to a function that edits it, or to a transform that may."""
    for view in _views(holder) if editors and isinstance(_item_of(holder), ast.Subscript) else ():
        if call := call_taking(view):
            is_unknown = own_attribute(call.func) and UNKNOWN in project.infer(call.func)
            if any(map(_edits_in_place, project.calls.receivers(view, call))) or (
                is_unknown and not project.fact(_transforms).isdisjoint(editors)
            ):
                return True
    return False


def _read_by_the_script(project: Project, store: ast.Attribute, loading: list[Callable]) -> ast.expr | None:
    cls = class_around(store)
    for read in filter(is_load, project.attributes(store.attr)):
        function = function_of(read)
        if function in loading or _is_filled(read) or (function and is_constructor(function)):
            continue
        owners = [it.cls for it in project.infer(read.value) if isinstance(it, Instance)]
        if last_name(read.value) == "dataset" or cls in owners:
            return read
    return None

"""The plain PyTorch fix for a list or dict of tensors: `register_buffer` for each, and a property."""

import ast
import builtins
import keyword
import re

from codemods.analysis.inference.classes import is_constructor, is_self, method_around
from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Container, Tensor
from codemods.analysis.pytorch.inherited_attributes import Attribute
from codemods.analysis.source.syntax import (
    Def,
    argument,
    call_taking,
    function_of,
    last_name,
    module_of,
    parent,
    start,
    text,
    within,
)
from codemods.editing.edits import Edit, Fix, Insert, Part, fix, quoted, replace
from codemods.rules.replication.helpers.buffers import register_buffer
from codemods.rules.replication.helpers.registration import holds_registered
from codemods.rules.replication.helpers.replicated import is_scripted, is_set_before_init, statement_in

_MOST_WRITTEN_OUT = 4
_MODEL = re.compile(r"(model|net|network|module)\w?$", re.IGNORECASE)


def as_buffers_and_property(attribute: Attribute) -> Fix | None:
    built = _built_once(attribute)
    if built is None or not _is_free(attribute) or attribute.project.fact(_pickles_models):
        return None
    statement, container = built
    builder = parent(statement)
    assert isinstance(builder, Def)
    instance = text(attribute.stores[0].value)
    if written := _registered_one_by_one(attribute, statement, instance):
        edits, result = written
    elif looped := _registered_in_a_loop(attribute, statement, container, instance):
        edits, result = looped
    else:
        return None
    getter = f"\n@property\ndef {attribute.name}({instance}):\n    return {result}"
    return fix(*edits, Insert(builder, (getter,), after=True))


def _built_once(attribute: Attribute) -> tuple[ast.Assign, Container] | None:
    """The assignment and its container, if only `__init__` builds it and it holds only tensors."""
    project, (store, *others) = attribute.project, attribute.stores
    statement, builder = parent(store), function_of(store)
    if (
        others
        or not isinstance(statement, ast.Assign)
        or statement.targets != [store]
        or not is_self(store.value)
    ):
        return None
    (container, *rest) = attribute.values
    if (
        rest
        or not isinstance(container, Container)
        or parent(statement) is not builder
        or not is_constructor(builder)
    ):
        return None
    is_builtin = not isinstance(container.node, ast.Call) or text(container.node.func) == container.kind
    if (
        container.kind not in ("list", "tuple", "dict")
        or not is_builtin
        or function_of(container.node) is not builder
    ):
        return None
    items = project.containers.item(attribute.values, None)
    if not all(isinstance(it, Tensor) and it.role == "constant" for it in items) or holds_registered(
        attribute
    ):
        return None
    named = [
        it
        for it in project.attributes(attribute.name)
        if it in attribute.all_accesses or not is_self(it.value)
    ]
    uses = [*named, *project.containers.references(container.node)]
    changes = [
        it
        for it in uses
        if it is not store and (mutation(it) or not isinstance(getattr(it, "ctx", ast.Load()), ast.Load))
    ]
    is_late = (
        function_of(it) is not builder or (start(it) > start(store) and it not in attribute.accesses)
        for it in changes
    )
    return (
        None if any(is_late) or any(_may_be_mutated(project, it) for it in uses) else (statement, container)
    )


def _may_be_mutated(project: Project, use: ast.expr) -> bool:
    """Whether it is returned, or passed to code that may change it, such as `random.shuffle`.

    The property builds a new container at each read, so such a change would be lost.
    """
    call = call_taking(use)
    names = project.names(call.func) if call and not isinstance(parent(use), ast.Starred) else {"torch."}
    return isinstance(parent(use), ast.Return) or not any(
        "." not in it or it.startswith("torch.") for it in names
    )


def _is_free(attribute: Attribute) -> bool:
    """Whether the class can take the property, and the names of the buffers are unused."""
    classes, name = attribute.project.classes, attribute.name
    family = classes.family(attribute.cls)
    if any(classes.members(cls, name) for cls in family) or name.startswith("__"):
        return False
    if is_scripted(attribute) or is_set_before_init(attribute) or module_of(attribute.cls).strings(name):
        return False
    return not any(
        it.attr.startswith(f"{name}_") and _is_generated(it.attr[len(name) + 1 :])
        for cls in family
        for it in classes.accesses(cls)
    )


def _is_generated(suffix: str) -> bool:
    return suffix.isdigit() or suffix in ("count", "keys")


def _pickles_models(project: Project) -> bool:
    """Whether the project pickles whole models. An old pickle lacks the buffers that the property reads."""
    calls = project.calls_to("torch.save", "ddp_support.save", "pickle.dump")
    saved = [node for call in calls if (node := argument(call, 0, "obj"))]
    saved += [value for node in saved if isinstance(node, ast.Dict) for value in node.values]
    return any(
        _MODEL.search(last_name(node))
        or any(map(project.classes.is_layer, project.containers.leaves(project.infer(node))))
        for node in saved
    )


def _registered_one_by_one(
    attribute: Attribute, statement: ast.Assign, instance: str
) -> tuple[list[Edit], str] | None:
    """For a short literal: one `register_buffer` for each tensor, and the property's result."""
    value = statement.value
    items = value.values if isinstance(value, ast.Dict) else getattr(value, "elts", [])
    keys = [key for key in getattr(value, "keys", ()) if isinstance(key, ast.Constant)]
    if (
        attribute.mutations
        or not 0 < len(items) <= _MOST_WRITTEN_OUT
        or any(isinstance(it, ast.Starred) for it in items)
    ):
        return None
    if (
        "#" in text(value)
        or any("\n" in text(it) for it in items)
        or (isinstance(value, ast.Dict) and len(keys) < len(items))
    ):
        return None
    names = [f"{attribute.name}_{index}" for index in range(len(items))]
    code: list[Part] = []
    for name, item in zip(names, items, strict=True):
        code += ["\n" * bool(code), *register_buffer(instance, quoted(name, statement), item)]
    reads = [f"{instance}.{name}" for name in names]
    if isinstance(value, ast.Dict):
        result = "{" + ", ".join(f"{text(key)}: {read}" for key, read in zip(keys, reads, strict=True)) + "}"
    else:
        result = (
            f"[{', '.join(reads)}]"
            if isinstance(value, ast.List)
            else f"({', '.join(reads)}{',' * (len(reads) == 1)})"
        )
    return [replace(statement, *code)], result


def _registered_in_a_loop(
    attribute: Attribute, statement: ast.Assign, container: Container, instance: str
) -> tuple[list[Edit], str] | None:
    """For any other container: the edits with a loop over its tensors, and the property's result."""
    project, name, builder = attribute.project, attribute.name, parent(statement)
    last = max((statement, *(statement_in(it, builder) for it in attribute.mutations)), key=start)
    before_the_end = [
        it
        for it in attribute.accesses
        if method_around(it) is builder and start(statement_in(it, builder)) <= start(last)
    ]
    calls = [
        it
        for it in within(builder, ast.Call)
        if start(statement) < start(it) and start(statement_in(it, builder)) <= start(last)
    ]
    reached = project.calls.reach(target.node for call in calls for target in project.calls.targets(call))
    if any(function_of(it) in reached for it in attribute.accesses) or any(
        function_of(it) is not builder for it in before_the_end
    ):
        return None
    if isinstance(last, ast.Return) or within(last, ast.Return):
        return None
    taken = {it.id for it in within(builder, ast.Name)} | {it.arg for it in within(builder, ast.arg)}
    edits: list[Edit] = []
    if isinstance(statement.value, ast.Name) and last is statement:
        variable = statement.value.id
    else:
        variable = _unused(name, taken)
        edits += [replace(it, variable) for it in before_the_end]
    index, tensor = _unused("index", taken | {variable}), _unused("tensor", taken | {variable})
    key = _unused("key", taken)
    buffer = "f" + quoted(f"{name}_{{{index}}}", statement)
    read = f"getattr({instance}, {buffer})"
    if container.kind == "dict":
        size, tensors = f"{instance}.{name}_keys = list({variable})", f"{variable}.values()"
        result = f"{{{key}: {read} for {index}, {key} in enumerate({instance}.{name}_keys)}}"
    else:
        size, tensors = f"{instance}.{name}_count = len({variable})", variable
        listed = f"{read} for {index} in range({instance}.{name}_count)"
        result = f"[{listed}]" if container.kind == "list" else f"tuple({listed})"
    loop = (
        f"{size}\nfor {index}, {tensor} in enumerate({tensors}):\n    ",
        *register_buffer(instance, buffer, tensor),
    )
    return [*edits, Insert(last, loop, after=True)] if edits else [replace(statement, *loop)], result


def _unused(name: str, taken: set[str]) -> str:
    while name in taken or keyword.iskeyword(name) or hasattr(builtins, name):
        name += "_"
    return name

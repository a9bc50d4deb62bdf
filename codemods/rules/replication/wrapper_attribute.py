import ast
from collections.abc import Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import is_self
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Instance, Made, Value
from codemods.analysis.pytorch.wrappers import wrapper_uses
from codemods.analysis.source.syntax import (
    conditions,
    function_of,
    is_load,
    last_name,
    module_of,
    parent,
    text,
)
from codemods.editing.edits import fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.replication.helpers.unwrapping import is_handled, is_wrapped_on_one_gpu, unwrapped

_WRAPPER_ATTRIBUTES = torch_api.MODULE_ATTRIBUTES | torch_api.words(
    """module device_ids output_device dim src_device_obj scatter gather replicate parallel_apply no_sync join
    require_backward_grad_sync xpu set_submodule"""
)


def find(project: Project) -> Iterator[Diagnosis]:
    uses = [(model, parent(model)) for model in project.fact(wrapper_uses) if not is_self(model)]
    stored = {use.attr for _, use in uses if isinstance(use, ast.Attribute) and not is_load(use)}
    for name in sorted(stored):
        accesses = [use for _, use in uses if isinstance(use, ast.Attribute) and use.attr == name]
        yield from _set_on_the_wrapper(project, name, [it for it in accesses if not is_handled(it.value)])
    for model, use in uses:
        if isinstance(use, ast.Attribute) and is_load(use) and use.attr not in stored:
            name, what = use.attr, f"has no `{use.attr}`"
        elif isinstance(use, ast.Subscript) and use.value is model:
            name, what = "__getitem__", "cannot be indexed"
        else:
            continue
        wrappers = list(filter(project.classes.is_wrapper, project.infer(model)))
        if all(_is_for_training(wrapper, model) for wrapper in wrappers):
            continue
        if any(_has(project, wrapper, name) for wrapper in wrappers) or is_handled(model):
            continue
        if any(_may_have(project, value, name) for value in _wrapped_models(project, model)):
            message = f"`{text(model)}` can be a DataParallel wrapper here, which {what}; the fix unwraps it"
            yield Diagnosis(use, message, fix(unwrapped(project, model)))


def _set_on_the_wrapper(project: Project, name: str, accesses: list[ast.Attribute]) -> Iterator[Diagnosis]:
    """One finding for a value that is meant for the model. Its reads move with its assignments."""
    store = next((it for it in accesses if not is_load(it) and _is_read_inside(project, it)), None)
    others = [it for it in project.attributes(name) if not is_load(it) and it not in accesses]
    if store is None or any(last_name(it.value) == "module" for it in others):  # it is set on both
        return
    # Unless the model has a value already, it crashes without the fix.
    has_value = others or any(_may_have(project, it, name) for it in _wrapped_models(project, store.value))
    is_safe = not (has_value and is_wrapped_on_one_gpu(project, store.value))
    yield Diagnosis(
        store,
        f"`{name}` is set on the DataParallel wrapper, where the model that reads it does not see it; "
        "the fix sets it on the model",
        fix(*(unwrapped(project, it.value) for it in accesses), safe=is_safe),
    )


def _is_read_inside(project: Project, store: ast.Attribute) -> bool:
    """Whether the wrapped model reads `self.name`, and the wrapper has no such attribute of its own."""
    classes = project.classes
    if any(_has(project, it, store.attr) for it in filter(classes.is_wrapper, project.infer(store.value))):
        return False
    models = (it for it in _wrapped_models(project, store.value) if isinstance(it, Instance))
    owners = (cls for model in models for cls in classes.mro(model.cls))
    return any(is_load(node) for cls in owners for node in classes.accesses(cls, store.attr))


def _wrapped_models(project: Project, model: ast.expr) -> list[Value]:
    wrappers = filter(project.classes.is_wrapper, project.infer(model))
    return [value for wrapper in wrappers for value in project.members.of(wrapper, "module")]


def _is_for_training(wrapper: Value, model: ast.expr) -> bool:
    """Whether another file wraps only under a flag such as `is_train`, and this script does not train."""
    wrap, module = getattr(wrapper, "call", None), module_of(model)
    if (
        wrap is None
        or module_of(wrap) is module
        or function_of(model)
        or {"backward", "step"} & {*module.attributes}
    ):
        return False
    return any(holds and "train" in ast.unparse(test).lower() for test, holds in conditions(wrap))


def _has(project: Project, wrapper: Value, name: str) -> bool:
    is_special = name.startswith("__") and name != "__getitem__"
    if name in _WRAPPER_ATTRIBUTES or is_special or name.startswith(("register_", "_forward_", "_backward_")):
        return True
    if not isinstance(wrapper, Instance):
        return False
    classes = project.classes
    members = classes.members(wrapper.cls, name) or classes.members(wrapper.cls, "__getattr__")
    return bool(members or classes.stores(classes.mro(wrapper.cls), name))


def _may_have(project: Project, model: Value, name: str) -> bool:
    """Whether the wrapped model may have this attribute. If not, the read is meant for another value."""
    if not isinstance(model, Instance):
        return name != "__getitem__" or (isinstance(model, Made) and model.name in torch_api.LAYER_CONTAINERS)
    classes = project.classes
    is_open = bool(classes.external_bases(model.cls) - {torch_api.MODULE})
    calls = classes.registrations(classes.mro(model.cls), *torch_api.REGISTRATIONS)
    is_set = bool(classes.stores(classes.mro(model.cls), name)) or any(name in text(call) for call in calls)
    return is_open or is_set or bool(classes.members(model.cls, name))


RULE = Rule(
    name="wrapper-attribute",
    group="replication",
    title="Ask the model, not its wrapper, for its own attributes",
    finds="""A layer, method or attribute of the model that is read from a variable that can hold its
        wrapper, or a value that the model reads and that is set on such a variable.
        Code that checks for the wrapper first is left alone.""",
    why="""A wrapper has only the attributes that every module has. So this works on one GPU and
        fails on several.""",
    error="AttributeError: 'DataParallel' object has no attribute 'fc'",
    remedy="""The fix goes through `.module`, or through `unwrap` where the model is not always wrapped.
        The fix of an assignment is unsafe if the model has ignored it so far on one GPU too.""",
    example=Example(
        """
        import torch

        def build(model):
            if torch.cuda.device_count() > 1:
                model = torch.nn.DataParallel(model)
            return model, torch.optim.SGD(model.head.parameters(), lr=0.1)
        """,
        """
        import torch
        import ddp_support as ddp

        def build(model):
            if torch.cuda.device_count() > 1:
                model = torch.nn.DataParallel(model)
            return model, torch.optim.SGD(ddp.unwrap(model).head.parameters(), lr=0.1)
        """,
    ),
    find=find,
)

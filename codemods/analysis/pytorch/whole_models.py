"""Operations on a whole model, which affect every module class inside it.

torch.jit.script(model), model.half()
for buffer in model.buffers(): buffer.mul_(decay)
"""

import ast
import re
from collections.abc import Iterable

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import class_of, is_self
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import UNKNOWN, External, Instance, Made
from codemods.analysis.source.syntax import (
    Def,
    argument,
    arguments,
    call_of,
    enclosing,
    last_name,
    text,
    within,
)

_MODEL_NAME = re.compile(r"(model|net|network|module)\d*$|^net[A-Z_]", re.IGNORECASE)
_NARROW_TYPE = re.compile(r"dtype|half|float(16|32|8\w*)?$|FloatTensor", re.IGNORECASE)


def scripted(project: Project) -> set[ast.ClassDef]:
    """The classes that TorchScript compiles."""
    subclasses = list(filter(project.classes.is_script_module, project.classes.modules))
    models = (argument(call, 0, "obj") for call in project.calls_to("torch.jit.script"))
    return _with_parts(project, subclasses) | _classes_in(project, filter(None, models))


def downcast(project: Project) -> set[ast.ClassDef]:
    """The classes that are cast to a dtype with less precision, or from complex to real."""
    casts = project.attributes("half", "bfloat16", "to", "type")
    return _classes_in(project, (cast.value for cast in casts if _narrows(cast)))


def with_rewritten_buffers(project: Project) -> set[ast.ClassDef]:
    """The classes whose buffers are all changed by one loop, such as a moving average."""
    walks = project.attributes("buffers", "named_buffers")
    return _classes_in(project, (walk.value for walk in walks if _feeds_a_writing_loop(walk)))


def _narrows(cast: ast.Attribute) -> bool:
    call = call_of(cast)
    if call is None or cast.attr in ("half", "bfloat16"):
        return call is not None
    return any(_NARROW_TYPE.search(text(given)) for given in arguments(call))


def _feeds_a_writing_loop(walk: ast.Attribute) -> bool:
    loop = enclosing(walk, ast.For)
    if loop is None or walk not in within(loop.iter, ast.Attribute):
        return False
    members = (node for statement in loop.body for node in within(statement, ast.Attribute))
    writes = (n.attr for n in members if torch_api.is_in_place(n.attr) or isinstance(n.ctx, ast.Store))
    return any(not name.startswith("requires_grad") for name in writes)


def _classes_in(project: Project, models: Iterable[ast.expr]) -> set[ast.ClassDef]:
    """The module classes inside these models. All of them, if a model cannot be inferred."""
    queue, found = list(models), list[ast.ClassDef]()
    if any(_MODEL_NAME.search(last_name(m)) and _is_opaque(project, m) for m in queue):
        return set(project.classes.modules)
    for model in queue:
        for value in filter(project.classes.is_layer, project.infer(model)):
            found += [value.cls] if isinstance(value, Instance) else []
            if isinstance(value, Instance | Made) and value.call and not is_self(model):
                given = (*arguments(value.call), *within(value.call, ast.Call))
                queue += [part for part in given if part not in queue]
    return _with_parts(project, found)


def _is_opaque(project: Project, model: ast.expr) -> bool:
    return any(value == UNKNOWN or isinstance(value, External) for value in project.infer(model))


def _with_parts(project: Project, classes: list[ast.ClassDef]) -> set[ast.ClassDef]:
    """These classes with their bases, and those that they build or call."""
    mro = project.classes.mro
    members = (member for cls in dict.fromkeys(classes) for base in mro(cls) for member in base.body)
    roots = [m for m in members if isinstance(m, Def) and m.name in ("__init__", "forward")]
    parts = filter(None, map(class_of, project.calls.reach(roots)))
    return {base for cls in (*classes, *parts) for base in mro(cls)}

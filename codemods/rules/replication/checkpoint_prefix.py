import ast
from collections.abc import Iterator
from dataclasses import dataclass

from codemods.analysis import scopes
from codemods.analysis.containers import mutation
from codemods.analysis.project import Project
from codemods.analysis.syntax import (
    argument,
    assigned_value,
    call_of,
    call_taking,
    is_constant,
    module_of,
    parent,
    string,
)
from codemods.analysis.values import NONE, Instance, Made, Value
from codemods.analysis.wrapping import wraps
from codemods.editing.edits import Support, fix, replace
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.replication.unwrapping import is_handled


@dataclass(frozen=True)
class _Form:
    """One way in which a model can appear: its class, and whether its keys start with `module.`."""

    kind: object
    is_wrapped: bool


def find(project: Project) -> Iterator[Diagnosis]:
    if not project.fact(wraps):
        return
    saves = list(_saves(project))
    for method in project.attributes("load_state_dict"):
        call = call_of(method)
        state = argument(call, 0, "state_dict") if call else None
        key = _loaded_key(project, state) if state else None
        if call is None or state is None or key is None or is_handled(method.value):
            continue
        expected = _forms(project, method.value)
        kinds = {form.kind for form in expected}
        matching = {
            save: forms
            for save, saved_key, forms in saves
            if saved_key == key and kinds & {f.kind for f in forms}
        }
        if matching and all(_may_differ(forms, expected) for forms in matching.values()):
            save = next(iter(matching))
            message = (
                f"{module_of(save).path}:{save.lineno} can save this model with keys that differ "
                "by a wrapper's "
                "`module.` prefix; the fix loads either form"
            )
            edit = replace(state, Support("match_prefix"), "(", method.value, ", ", state, ")")
            strict = argument(call, 1, "strict")
            yield Diagnosis(call, message, fix(edit, safe=strict is None or is_constant(strict, True)))


def _may_differ(saved: set[_Form], expected: set[_Form]) -> bool:
    """Where both sides may be wrapped, they are usually wrapped under the same condition."""
    return any(form.is_wrapped for form in saved) != any(form.is_wrapped for form in expected)


def _forms(project: Project, model: ast.expr) -> set[_Form]:
    def kind(value: Value) -> object:
        return value.cls if isinstance(value, Instance) else value.name if isinstance(value, Made) else None

    forms = set()
    for value in project.infer(model) - {NONE}:
        is_wrapped = project.classes.is_wrapper(value)
        inner = project.members.of(value, "module") if is_wrapped else [value]
        forms |= {
            _Form(kind(layer), is_wrapped)
            for layer in inner
            if project.classes.is_layer(layer) and not project.classes.is_wrapper(layer)
        }
    return forms


def _saves(project: Project) -> Iterator[tuple[ast.Call, str, set[_Form]]]:
    """Each `state_dict()` that is saved as it is, with the key that it is saved under."""
    for method in project.attributes("state_dict"):
        if call := call_of(method):
            keys = (_saved_key(project, reference) for reference in project.containers.references(call))
            yield from ((call, key, _forms(project, method.value)) for key in keys if key is not None)


def _saved_key(project: Project, state: ast.expr) -> str | None:
    outer, call = parent(state), call_taking(state)
    if isinstance(outer, ast.Dict) and state in outer.values:
        return string(outer.keys[outer.values.index(state)])
    return "" if call and project.names(call.func) & {"torch.save", "ddp_support.save"} else None


def _loaded_key(project: Project, state: ast.expr) -> str | None:
    """The key under which a state is read straight from a file; empty if it is the whole file."""
    match state:
        case ast.Call() if project.names(state.func) & {"torch.load", "ddp_support.load"}:
            return ""
        case ast.Subscript(value=whole, slice=ast.Constant(value=str(key))):
            return key if _loaded_key(project, whole) == "" else None
        case ast.Name():
            bindings = [binding for binding in scopes.bindings(state) if isinstance(binding, ast.Name)]
            if any(mutation(use) for binding in bindings for use in scopes.uses(binding)):
                return None
            values = [
                value for value in map(assigned_value, bindings) if value and state not in ast.walk(value)
            ]
            keys = {_loaded_key(project, value) for value in values}
            return keys.pop() if len(keys) == 1 and len(values) == len(scopes.bindings(state)) else None
    return None


RULE = Rule(
    name="checkpoint-prefix",
    group="replication",
    title="Load checkpoints with or without the wrapper's prefix",
    finds="""A checkpoint that can be saved from a wrapper and is loaded into the bare model of the
        same class, or the other way round. Code that edits the keys itself is left alone.""",
    why="""A wrapper's keys start with `module.`, so what was trained on several GPUs does not load
        on one.""",
    error='Missing key(s) in state_dict: "fc.weight". Unexpected key(s) in state_dict: "module.fc.weight".',
    remedy="""`match_prefix` adds or removes the prefix when that fits the model better. What is saved
        stays the same. With `strict=False` the fix is unsafe: such a load skipped every weight in
        silence, and now takes them.""",
    example=Example(
        """
        import torch
        from torch import nn

        def train():
            model = nn.DataParallel(nn.Linear(4, 2))
            torch.save(model.state_dict(), "last.pt")

        def evaluate():
            model = nn.Linear(4, 2)
            model.load_state_dict(torch.load("last.pt"))
        """,
        """
        import torch
        from torch import nn
        import ddp_support as ddp

        def train():
            model = nn.DataParallel(nn.Linear(4, 2))
            torch.save(model.state_dict(), "last.pt")

        def evaluate():
            model = nn.Linear(4, 2)
            model.load_state_dict(ddp.match_prefix(model, torch.load("last.pt")))
        """,
    ),
    find=find,
)

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import NONE, Instance, Made, Value
from codemods.analysis.pytorch.wrappers import wraps
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    argument,
    assigned_value,
    call_of,
    call_taking,
    guards,
    is_constant,
    is_main_guard,
    last_name,
    module_of,
    parent,
    start,
    string,
    text,
    within,
)
from codemods.editing.edits import Support, fix, replace
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.replication.helpers.unwrapping import is_handled


@dataclass(frozen=True)
class _Form:
    """A model's class, and whether it is wrapped so that its keys start with `module.`."""

    kind: object
    is_wrapped: bool


def find(project: Project) -> Iterator[Diagnosis]:
    if not project.fact(wraps):
        return
    saves = list(_saves(project))
    for call, model, state, is_non_strict in _loads(project):
        if (key := _loaded_key(project, state)) is None or is_handled(model):
            continue
        expected = _forms(project, model)
        kinds = {form.kind for form in expected}
        matching = {
            save: forms
            for save, saved_key, forms in saves
            if saved_key == key and kinds & {f.kind for f in forms}
        }
        is_independent = any(_is_optional(project, wrap, is_non_strict) for wrap in _wraps_of(project, model))
        if matching and all(_may_differ(forms, expected, is_independent) for forms in matching.values()):
            save = next(iter(matching))
            message = (
                f"{module_of(save).path}:{save.lineno} can save this model with keys that differ from these "
                "by the `module.` prefix; the fix loads either form"
            )
            place = _where_read(state, model)
            edit = replace(place, Support("match_prefix"), "(", text(model), ", ", place, ")")
            is_in_scope = scopes.means_the_same_at(model, place)
            yield Diagnosis(call, message, fix(edit, safe=not is_non_strict) if is_in_scope else None)


def _loads(project: Project) -> Iterator[tuple[ast.AST, ast.expr, ast.expr, bool]]:
    """Each place that loads weights, with the model, the state, and whether unknown keys are skipped."""
    for method in project.attributes("load_state_dict"):
        if (call := call_of(method)) and (state := argument(call, 0, "state_dict")):
            strict = argument(call, 1, "strict")
            yield call, method.value, state, not (strict is None or is_constant(strict, True))
    for method in project.attributes("state_dict"):
        for keys in project.containers.references(call) if (call := call_of(method)) else ():
            listed = call_of(parent(keys)) if last_name(parent(keys)) == "keys" else keys
            if listed and isinstance(test := parent(listed), ast.Compare) and (state := _filtered_by(test)):
                yield test, method.value, state, True


def _filtered_by(test: ast.Compare) -> ast.expr | None:
    """Finds `state` in `for key, value in state.items(): if key in model.state_dict()`."""
    is_lookup = isinstance(test.ops[0], ast.In | ast.NotIn)
    match scopes.bindings(test.left) if isinstance(test.left, ast.Name) and is_lookup else []:
        case [ast.Name() as key] if isinstance(parent(key), ast.Tuple):
            is_edited = any(_is_edited(use) for use in scopes.uses(key))
            match getattr(parent(parent(key)), "iter", None):
                case ast.Call(func=ast.Attribute(attr="items", value=state)) if not is_edited:
                    return state
    return None


def _is_edited(key: ast.Name) -> bool:
    """Whether a key is changed before use, as in `key[7:]`, `key.replace(...)` and `"module." + key`."""
    outer = parent(key)
    return isinstance(outer, ast.BinOp) or (
        isinstance(outer, ast.Attribute | ast.Subscript) and outer.value is key
    )


def _may_differ(saved: set[_Form], expected: set[_Form], is_independent: bool) -> bool:
    """Whether the saved keys and the expected keys may differ in their prefix.

    If both models may be wrapped, they are assumed to be wrapped under the same condition, unless
    `is_independent` is set.
    """
    if is_independent and len({form.is_wrapped for form in expected}) > 1:
        return True
    return any(form.is_wrapped for form in saved) != any(form.is_wrapped for form in expected)


def _wraps_of(project: Project, model: ast.expr) -> list[ast.Call]:
    calls = (getattr(value, "call", None) for value in project.infer(model))
    return [call for call in calls if call and call in project.fact(wraps)]


def _is_optional(project: Project, wrap: ast.Call, is_non_strict: bool) -> bool:
    """Whether a function wraps the model for some of its callers only.

    A non-strict load hides a mismatch, so for it any condition around the wrap counts.
    """
    tests = [test for test, _ in guards(wrap) if not is_main_guard(parent(test))]
    if any("isinstance" in text(test) for test in tests):
        return False  # it wraps unless the model is wrapped already
    asked = (it for test in tests for name in within(test, ast.Name) for it in scopes.bindings(name))
    choices = (project.calls.passed_to(it)[0] for it in asked if isinstance(it, ast.arg))
    return (is_non_strict and bool(tests)) or any(
        len(set(map(ast.unparse, passed))) > 1 and any(isinstance(it, ast.Constant) for it in passed)
        for passed in choices
    )


def _where_read(state: ast.expr, model: ast.expr) -> ast.expr:
    """Where to apply `match_prefix`: at the assignment, if code reads the keys before the load."""
    match scopes.bindings(state) if isinstance(state, ast.Name) else []:
        case [ast.Name() as variable] if value := assigned_value(variable):
            others = [use for use in scopes.uses(variable) if use is not state]
            is_earlier = bool(others) and all(
                start(use) < start(state) and not call_taking(use) for use in others
            )
            if is_earlier and isinstance(model, ast.Name) and scopes.means_the_same_at(model, value):
                return value
    return state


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
    """Each `state_dict()` that is saved unchanged, with its key in the checkpoint and the model's forms."""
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
    """The key under which a state dict is read unchanged from a checkpoint. Empty if it is the whole file."""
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
    finds="""A checkpoint that can be saved from a wrapper and is loaded into an unwrapped model of the same
        class, or the other way round. That includes a function that wraps for some callers only, and a
        non-strict load into a model that is only sometimes wrapped. Code that edits the keys itself is left
        alone.""",
    why="""A wrapper's keys start with `module.`, so what was trained on several GPUs does not load
        on one.""",
    error='Missing key(s) in state_dict: "fc.weight". Unexpected key(s) in state_dict: "module.fc.weight".',
    remedy="""`match_prefix` adds or removes the prefix when that fits the model better. What is saved stays
        the same. With `strict=False`, or a filter for the keys that the model knows, the fix is unsafe: such
        a load used to skip every weight silently, and now loads them.""",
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

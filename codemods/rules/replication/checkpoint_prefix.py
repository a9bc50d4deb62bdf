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
    """One way in which a model can appear: its class, and whether its keys start with `module.`."""

    kind: object
    is_wrapped: bool


def find(project: Project) -> Iterator[Diagnosis]:
    if not project.fact(wraps):
        return
    saves = list(_saves(project))
    for call, model, state, is_lenient in _loads(project):
        if (key := _loaded_key(project, state)) is None or is_handled(model):
            continue
        expected = _forms(project, model)
        kinds = {form.kind for form in expected}
        matching = {
            save: forms
            for save, saved_key, forms in saves
            if saved_key == key and kinds & {f.kind for f in forms}
        }
        is_chosen = any(_is_optional(project, wrap, is_lenient) for wrap in _wraps_of(project, model))
        if matching and all(_may_differ(forms, expected, is_chosen) for forms in matching.values()):
            save = next(iter(matching))
            message = (
                f"{module_of(save).path}:{save.lineno} can save this model with keys that differ "
                "by a wrapper's "
                "`module.` prefix; the fix loads either form"
            )
            place = _where_read(state, model)
            edit = replace(place, Support("match_prefix"), "(", text(model), ", ", place, ")")
            is_in_scope = scopes.means_the_same_at(model, place)
            yield Diagnosis(call, message, fix(edit, safe=not is_lenient) if is_in_scope else None)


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
    """The checkpoint whose keys, as they are, a loop looks up in the model's."""
    is_lookup = isinstance(test.ops[0], ast.In | ast.NotIn)
    match scopes.bindings(test.left) if isinstance(test.left, ast.Name) and is_lookup else []:
        case [ast.Name() as key] if isinstance(parent(key), ast.Tuple):
            is_edited = any(_is_edited(use) for use in scopes.uses(key))
            match getattr(parent(parent(key)), "iter", None):
                case ast.Call(func=ast.Attribute(attr="items", value=state)) if not is_edited:
                    return state
    return None


def _is_edited(key: ast.Name) -> bool:
    """As in `key[7:]`, `key.replace(...)` and `"module." + key`."""
    outer = parent(key)
    return isinstance(outer, ast.BinOp) or (
        isinstance(outer, ast.Attribute | ast.Subscript) and outer.value is key
    )


def _may_differ(saved: set[_Form], expected: set[_Form], is_chosen: bool) -> bool:
    """Where both sides may be wrapped, they are usually wrapped under the same condition.

    `is_chosen` says not to rely on that: the callers choose, or a mismatch would pass in silence.
    """
    if is_chosen and len({form.is_wrapped for form in expected}) > 1:
        return True
    return any(form.is_wrapped for form in saved) != any(form.is_wrapped for form in expected)


def _wraps_of(project: Project, model: ast.expr) -> list[ast.Call]:
    calls = (getattr(value, "call", None) for value in project.infer(model))
    return [call for call in calls if call and call in project.fact(wraps)]


def _is_optional(project: Project, wrap: ast.Call, is_lenient: bool) -> bool:
    """Whether a builder wraps for some of its callers only. For a lenient load, any condition will do."""
    tests = [test for test, _ in guards(wrap) if not is_main_guard(parent(test))]
    if any("isinstance" in text(test) for test in tests):
        return False  # it wraps whatever is not wrapped yet
    asked = (it for test in tests for name in within(test, ast.Name) for it in scopes.bindings(name))
    choices = (project.calls.passed_to(it)[0] for it in asked if isinstance(it, ast.arg))
    return (is_lenient and bool(tests)) or any(
        len(set(map(ast.unparse, passed))) > 1 and any(isinstance(it, ast.Constant) for it in passed)
        for passed in choices
    )


def _where_read(state: ast.expr, model: ast.expr) -> ast.expr:
    """Code that looks at the keys before the load must see the right ones too."""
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
        same class, or the other way round. That includes one builder that wraps for some callers only,
        and a lenient load of a model that is only sometimes wrapped. Code that edits the keys itself is
        left alone.""",
    why="""A wrapper's keys start with `module.`, so what was trained on several GPUs does not load
        on one.""",
    error='Missing key(s) in state_dict: "fc.weight". Unexpected key(s) in state_dict: "module.fc.weight".',
    remedy="""`match_prefix` adds or removes the prefix when that fits the model better. What is saved
        stays the same. With `strict=False`, or a filter for the keys that the model knows, the fix is unsafe:
        such a load skipped every weight in silence, and now takes them.""",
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

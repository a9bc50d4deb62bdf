"""The fix that several rules share: `name = ddp.Replicated()` in the attribute's class."""

import ast

from codemods.analysis.inference.classes import is_self, method_around, self_name
from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.values import Container
from codemods.analysis.pytorch.inherited_attributes import Attribute
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import Def, ancestors, assigned_value, first_statement, parent, start
from codemods.editing.edits import Edit, Fix, Insert, Support, quoted

DECLARED = "the fix declares it `Replicated`, so that each replica sees its own"
REMEDY = """The class declares the attribute `Replicated`. It stays a real list, dict or function, and
    the code that fills and reads it is unchanged. A replica that reads it gets a copy that
    refers to its own tensors and layers. `state_dict()` and `parameters()` stay the same."""


def is_declared(attribute: Attribute) -> bool:
    project = attribute.project
    members = (
        member
        for cls in _declaring_classes(attribute)
        for member in project.classes.members(cls, attribute.name)
    )
    values = filter(None, map(_declared_value, members))
    return any(isinstance(v, ast.Call) and "ddp_support.Replicated" in project.names(v.func) for v in values)


def _declaring_classes(attribute: Attribute) -> list[ast.ClassDef]:
    """The classes to declare it in.

    For a mixin's `forward` those are the modules that inherit it. `nn.Module.forward` would otherwise hide
    the declaration.
    """
    classes = attribute.project.classes
    if classes.is_module(attribute.cls) or attribute.name != "forward":
        return [attribute.cls]
    return list(filter(classes.is_module, classes.descendants(attribute.cls)))


def _declared_value(member: scopes.Binding) -> ast.expr | None:
    return assigned_value(member) if isinstance(member, ast.Name) else None


def is_scripted(attribute: Attribute) -> bool:
    """Whether it is in a ScriptModule, which supports neither descriptors nor non-persistent buffers."""
    return attribute.project.classes.is_script_module(attribute.cls)


def declare(attribute: Attribute, registers_later: bool = False) -> Fix | None:
    """The fix that declares an attribute `Replicated`, or None if that is not possible.

    Set `registers_later` if its layers may be registered only after it is assigned.
    """
    classes, name = attribute.project.classes, attribute.name
    members = [member for cls in classes.family(attribute.cls) for member in classes.members(cls, name)]
    is_taken = any(not isinstance(parent(m), ast.AnnAssign) or _declared_value(m) for m in members)
    if is_taken or is_scripted(attribute) or name.startswith("__"):
        return None
    if any(node in attribute.on_replica for node in attribute.mutations) or is_set_before_init(attribute):
        return None
    edits: list[Edit] = [
        Insert(first, (f"{name} = ", Support("Replicated"), "()" + "\n" * isinstance(first, Def)))
        for first in map(first_statement, _declaring_classes(attribute))
        if first
    ]
    for method, last in _last_changes(attribute, registers_later).items():
        code = (Support("refresh"), f"({self_name(method)}, {quoted(name, method)})")
        edits.append(Insert(last, code, after=not isinstance(last, ast.Return)))
    return Fix(tuple(edits))


def is_set_before_init(attribute: Attribute) -> bool:
    """Whether it is assigned before `super().__init__()`, when no buffer can be registered yet."""
    calls = [
        node
        for node in ast.walk(attribute.cls)
        if isinstance(node, ast.Attribute) and node.attr == "__init__"
    ]
    return any(
        method_around(store) is method_around(call) and start(store) < start(call)
        for store in attribute.stores
        for call in calls
    )


def statement_in(node: ast.AST, method: ast.AST) -> ast.stmt:
    """The statement directly in a method's body that contains a node."""
    return next(it for it in ancestors(node) if isinstance(it, ast.stmt) and parent(it) is method)


def _last_changes(attribute: Attribute, registers_later: bool) -> dict[Def, ast.stmt]:
    """For each method that changes the attribute in place, the statement after which to call `refresh`."""
    changes: list[ast.AST] = [node for node in attribute.mutations if is_self(node.value)]
    for maker in (value.node for value in attribute.values if isinstance(value, Container)):
        uses = [use for use in attribute.project.containers.references(maker) if mutation(use)]
        stores = [store for store in attribute.stores if method_around(store) is method_around(maker)]
        changes += [
            u for u in uses if isinstance(u, ast.Name) and any(start(u) > start(store) for store in stores)
        ]
    last: dict[Def, ast.stmt] = {}
    for node in sorted(changes, key=start):
        if method := method_around(node):
            last[method] = statement_in(node, method)
    if registers_later:
        methods = [method for node in (*attribute.stores, *changes) if (method := method_around(node))]
        builders = attribute.project.classes.methods(attribute.cls, "__init__")
        for method in methods:
            callers = {method_around(call) for call, _ in attribute.project.calls.callers(method)}
            for finisher in (method, *callers.intersection(builders)):
                if finisher and parent(finisher) in attribute.project.classes.family(attribute.cls):
                    last[finisher] = finisher.body[-1]
    return last

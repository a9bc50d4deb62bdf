import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from codemods.analysis.inference.classes import is_self
from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import DISTRIBUTED
from codemods.analysis.inference.values import Class, External, Function, Instance
from codemods.analysis.pytorch.inherited_attributes import inherited
from codemods.analysis.pytorch.lost_state import may_be_replicated
from codemods.analysis.pytorch.registry import Registry
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.pytorch.wrappers import wraps
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Callable,
    arguments,
    assigned_value,
    call_of,
    function_of,
    inside,
    is_load,
    last_name,
    parent,
    root_of,
    same,
    targets_of,
    text,
    within,
)
from codemods.editing.edits import Fix, Support, fix, quoted, replace
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.helpers.captures import captured_by

_BINDERS = ("MethodType", "__get__", "partial")


@dataclass(frozen=True)
class _Patch:
    place: ast.Assign | ast.Call
    owner: ast.expr
    name: str
    value: ast.expr


def find(project: Project) -> Iterator[Diagnosis]:
    for patch in _patches(project):
        if is_self(patch.owner) or not _may_be_replicated(project, patch):
            continue
        held = _captured(project, patch.value, patch.owner)
        if own := [node for node in held if _is_part_of(node, patch.owner)]:
            found = _bound_to_replicas(project, patch, own, [node for node in held if node not in own])
            remedy = "the fix binds it to each replica" if found else "override it in a subclass instead"
            yield Diagnosis(
                patch.place,
                f"this `{patch.name}` is bound to `{text(patch.owner)}` itself, so a replica computes with "
                f"the first GPU's weights; {remedy}",
                found,
            )


def _patches(project: Project) -> Iterator[_Patch]:
    """Each assignment to `obj.forward`, or of a bound method to another name that replicas read."""
    bound = [call for method in project.attributes("__get__") if (call := call_of(method))]
    bound += project.calls_to("types.MethodType")
    stores = [*project.attributes("forward"), *(it for call in bound for it in targets_of(call))]
    found = [
        _Patch(statement, store.value, store.attr, statement.value)
        for store in dict.fromkeys(stores)
        if isinstance(store, ast.Attribute)
        and isinstance(statement := parent(store), ast.Assign)
        and not is_load(store)
    ]
    for call in project.calls_to("setattr"):
        match call.args:
            case [owner, ast.Constant(value=str(name)), value] if name == "forward" or value in bound:
                found.append(_Patch(call, owner, name, value))
    on_replica = partial(runs_on_replica, project)
    return (it for it in found if it.name == "forward" or any(map(on_replica, project.attributes(it.name))))


def _bound_to_replicas(
    project: Project, patch: _Patch, own: list[ast.expr], others: list[ast.expr]
) -> Fix | None:
    """The `set_method` fix, if the patch refers only to the layer's own parts and not through a global."""
    is_carried = all(function_of(node) is function_of(patch.place) or _is_local(node) for node in own)
    has_other_layers = any(map(project.fact(Registry).has_weights, project.inference.union(others)))
    if not is_carried or has_other_layers or len(getattr(patch.place, "targets", ())) > 1:
        return None
    name = quoted(patch.name, patch.place)
    edit = replace(patch.place, Support("set_method"), "(", patch.owner, f", {name}, ", patch.value, ")")
    return fix(edit, safe=not project.fact(_compares_types))


def _may_be_replicated(project: Project, patch: _Patch) -> bool:
    is_for_ddp = not project.fact(wraps) and any(project.references_to(DISTRIBUTED))
    if is_for_ddp or runs_on_replica(project, patch.place):
        return False
    attributes = (it for it in project.fact(inherited) if patch.place in map(parent, it.stores))
    if any(map(captured_by, attributes)):
        return False  # captured-self reports this one
    owners = project.infer(patch.owner)
    is_class = any(
        isinstance(it, Class) or (isinstance(it, External) and "()" not in it.name) for it in owners
    )
    functions = (it.node for it in project.infer(patch.value) if isinstance(it, Function) and not it.bound)
    is_class |= any(parameter.arg == "self" for it in functions for parameter in it.args.args[:1])
    if is_class or last_name(patch.owner) == "__class__" or any(map(project.classes.is_wrapper, owners)):
        return False
    if not all(map(project.classes.is_layer, owners)):
        # The owner may not be a module. Assume that it is only if the method is called `forward`.
        return patch.name == "forward" and not all(isinstance(it, Instance) for it in owners)
    return any(
        project.fact(Registry).has_weights(it)
        and (not isinstance(it, Instance) or may_be_replicated(project, it.cls))
        for it in owners
    )


def _captured(project: Project, patch: ast.expr, owner: ast.expr) -> list[ast.expr]:
    """The expressions that a patch keeps a reference to: what it is bound to, and what it closes over."""

    def step(node: ast.expr) -> Iterator[ast.expr]:
        if isinstance(node, ast.Call):
            if last_name(node.func) in _BINDERS or project.calls.targets(node):
                yield from arguments(node)
            if isinstance(node.func, ast.Attribute) and node.func.attr == "__get__":
                yield node.func.value
        elif isinstance(node, ast.Lambda):
            yield from _free_variables(node)
        elif isinstance(node, ast.Name) and not same(node, owner):
            for binding in scopes.bindings(node):
                if isinstance(binding, ast.FunctionDef):
                    yield from _free_variables(binding)
                elif isinstance(value := assigned_value(binding), ast.Attribute | ast.Subscript | ast.Lambda):
                    yield value

    return [it for it in reachable([patch], step) if isinstance(it, ast.Name | ast.Attribute | ast.Subscript)]


def _free_variables(function: Callable) -> list[ast.expr]:
    found: list[ast.expr] = []
    for name in within(function, ast.Name):
        bindings = scopes.bindings(name) if is_load(name) else []
        if bindings and not any(
            inside(it, function) or isinstance(it, ast.alias | ast.ClassDef) for it in bindings
        ):
            found.append(name)
    return found


def _is_part_of(node: ast.expr, owner: ast.expr, depth: int = 3) -> bool:
    """Whether an expression is the layer, a member of it, or a variable that was assigned one."""
    while isinstance(node, ast.Attribute | ast.Subscript) and not same(node, owner):
        node = node.value
    if same(node, owner):
        return True
    values = map(assigned_value, scopes.bindings(node)) if isinstance(node, ast.Name) and depth else ()
    return any(value and _is_part_of(value, owner, depth - 1) for value in values)


def _is_local(node: ast.expr) -> bool:
    """Whether a function captures this value. A global is looked up at each call, and cannot be rebound."""
    root = root_of(node)
    if function_of(node) is None or not isinstance(root, ast.Name) or isinstance(parent(node), ast.arguments):
        return True
    return all(map(function_of, scopes.bindings(root)))


def _compares_types(project: Project) -> bool:
    """Whether the project tests `type(layer) == SomeClass`, which fails for a subclass."""
    tests = (parent(call) for call in project.calls_to("type"))
    kinds = (it for test in tests if isinstance(test, ast.Compare) for it in test.comparators)
    return any(
        isinstance(it, Class) or getattr(it, "name", "").startswith("torch.nn.")
        for kind in kinds
        for it in project.containers.leaves(project.infer(kind))
    )


RULE = Rule(
    name="patched-forward",
    group="replication",
    title="Bind a patched forward to the replica",
    finds="""Code that sets `forward` on a module from outside its class, to a bound method, a `partial` or a
        closure that refers to that module. Other bound methods that are set this way count too, if a replica
        calls them.""",
    why="""A replica inherits the patch, which still refers to the original, whose weights are on the first
        GPU.""",
    error=DEVICE_MISMATCH,
    remedy="""`set_method` makes the same assignment, and gives each replica a copy that refers to the
        replica. To do that it gives the layer a subclass of the same name, so the fix is unsafe in a project
        that tests `type(layer) == ...`. A patch that uses a global, or another layer's weights, is only
        reported.""",
    example=Example(
        """
        from torch import nn

        def rectify(layer):
            plain = layer.forward
            layer.forward = lambda x: plain(x).relu()
        """,
        """
        from torch import nn
        import ddp_support as ddp

        def rectify(layer):
            plain = layer.forward
            ddp.set_method(layer, "forward", lambda x: plain(x).relu())
        """,
    ),
    find=find,
)

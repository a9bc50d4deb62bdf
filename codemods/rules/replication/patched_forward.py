import ast
from collections.abc import Iterator

from codemods.analysis import scopes
from codemods.analysis.attributes import inherited
from codemods.analysis.classes import is_self
from codemods.analysis.project import Project
from codemods.analysis.registry import Registry
from codemods.analysis.state import may_be_replicated
from codemods.analysis.syntax import (
    Callable,
    arguments,
    assigned_value,
    function_of,
    inside,
    is_load,
    last_name,
    parent,
    root_of,
    same,
    text,
    within,
)
from codemods.analysis.torch_api import DISTRIBUTED
from codemods.analysis.values import Class, External, Instance
from codemods.analysis.wrapping import wraps
from codemods.editing.edits import Support, fix, replace
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.captures import captured_by

_BINDERS = ("MethodType", "__get__", "partial")


def find(project: Project) -> Iterator[Diagnosis]:
    for store in project.attributes("forward"):
        patch = None if is_load(store) or is_self(store.value) else assigned_value(store)
        if patch is None or not _may_be_replicated(project, store):
            continue
        held = _held(project, patch, store.value)
        own = [node for node in held if _is_part_of(node, store.value)]
        if not own:
            continue
        message = (
            f"this `forward` is bound to `{text(store.value)}` itself, so a replica computes with the first "
            "GPU's weights"
        )
        # Only what the patch carries with it can be exchanged, and only for the layer's own parts.
        is_reachable = all(
            inside(node, patch) and function_of(node) is function_of(patch) or _is_local(node) for node in own
        )
        others = project.inference.union(node for node in held if node not in own)
        statement = parent(store)
        is_plain = isinstance(statement, ast.Assign) and statement.targets == [store]
        if not is_plain or not is_reachable or any(map(project.fact(Registry).has_weights, others)):
            yield Diagnosis(store, f"{message}; override `forward` in a subclass, and register what it uses")
        else:
            assert isinstance(statement, ast.Assign)
            edit = replace(statement, Support("set_forward"), "(", store.value, ", ", patch, ")")
            found = fix(edit, safe=not project.fact(_compares_types))
            yield Diagnosis(store, f"{message}; the fix binds it to each replica", found)


def _may_be_replicated(project: Project, store: ast.Attribute) -> bool:
    if project.calls.runs_on_replica(store) or (
        not project.fact(wraps) and any(project.references_to(DISTRIBUTED))
    ):
        return False
    if any(store in it.stores and captured_by(it) for it in project.fact(inherited) if it.name == "forward"):
        return False  # captured-self has it
    owners = project.infer(store.value)
    is_class = any(
        isinstance(it, Class) or (isinstance(it, External) and "()" not in it.name) for it in owners
    )
    if is_class or last_name(store.value) == "__class__" or any(map(project.classes.is_wrapper, owners)):
        return False
    if not all(map(project.classes.is_layer, owners)):
        return not all(isinstance(it, Instance) for it in owners)
    return any(
        project.fact(Registry).has_weights(it)
        and (not isinstance(it, Instance) or may_be_replicated(project, it.cls))
        for it in owners
    )


def _held(project: Project, patch: ast.expr, owner: ast.expr) -> list[ast.expr]:
    """The expressions whose values a patch holds on to: what it is bound to, and what it closes over."""
    queue, found = [patch], list[ast.expr]()
    for node in queue:
        fresh: list[ast.expr] = []
        if isinstance(node, ast.Call):
            fresh += (
                arguments(node) if last_name(node.func) in _BINDERS or project.calls.targets(node) else []
            )
            fresh += (
                [node.func.value]
                if isinstance(node.func, ast.Attribute) and node.func.attr == "__get__"
                else []
            )
        elif isinstance(node, ast.Lambda):
            fresh += _free_variables(node)
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            found.append(node)
            for binding in (
                scopes.bindings(node) if isinstance(node, ast.Name) and not same(node, owner) else ()
            ):
                if isinstance(binding, ast.FunctionDef):
                    fresh += _free_variables(binding)
                elif isinstance(value := assigned_value(binding), ast.Attribute | ast.Subscript | ast.Lambda):
                    fresh.append(value)
        queue += [it for it in fresh if it not in queue]
    return found


def _free_variables(function: Callable) -> list[ast.expr]:
    """With the attributes that are read from them."""
    found: list[ast.expr] = []
    for name in within(function, ast.Name):
        if is_load(name) and (bindings := scopes.bindings(name)):
            if not any(inside(it, function) or isinstance(it, ast.alias | ast.ClassDef) for it in bindings):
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
    """A function finds a global by its name at each call, so that cannot be exchanged."""
    root = root_of(node)
    if function_of(node) is None or not isinstance(root, ast.Name) or isinstance(parent(node), ast.arguments):
        return True
    return all(map(function_of, scopes.bindings(root)))


def _compares_types(project: Project) -> bool:
    """Whether code may tell a layer's class from a subclass of it."""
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
    finds="""Code outside a class that sets `forward` on one of its objects, to a bound method, a `partial` or
        a closure that holds that object.""",
    why="""A replica inherits the patch, which still refers to the original, whose weights are on the first
        GPU.""",
    error=DEVICE_MISMATCH,
    remedy="""`set_forward` makes the same assignment, and gives each replica a copy that refers to itself. The
        layer gets a subclass of the same name for that, so the fix is unsafe in a project that compares the
        types of layers exactly. A patch that uses a global, or another layer's weights, is reported.""",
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
            ddp.set_forward(layer, lambda x: plain(x).relu())
        """,
    ),
    find=find,
)

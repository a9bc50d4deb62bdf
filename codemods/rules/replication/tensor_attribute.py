import ast
from collections.abc import Iterable, Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import is_constructor, is_self, method_around
from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import NONE, UNKNOWN, Tensor
from codemods.analysis.pytorch.inherited_attributes import Attribute
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.pytorch.tensor_flow import Flow
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    assigned_value,
    call_of,
    enclosing,
    inside,
    is_load,
    last_name,
    parent,
    start,
    within,
)
from codemods.editing.edits import Edit, Fix, fix, quoted, replace
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.helpers.attribute_faults import with_fault
from codemods.rules.replication.helpers.buffers import buffer_or_move, register_buffer, risk_in_class
from codemods.rules.replication.helpers.replicated import declare, is_scripted, is_set_before_init


def find(project: Project) -> Iterator[Diagnosis]:
    for attribute in with_fault(project, "tensor"):
        message = (
            f"`self.{attribute.name}` is a plain tensor, which stays on one device when the module is "
            "replicated"
        )
        as_buffer = _registered(attribute) or declare(attribute)
        yield buffer_or_move(attribute, message, "the fix makes it a non-persistent buffer", as_buffer)
    yield from _set_by_name(project)


def _registered(attribute: Attribute) -> Fix | None:
    if not _holds_only_tensors(attribute) or is_scripted(attribute) or is_set_before_init(attribute):
        return None
    if attribute.name in torch_api.MODULE_ATTRIBUTES:
        return None  # `register_buffer` rejects a name such as `half` or `type`
    edits: list[Edit] = []
    for store in _first_stores(attribute):
        match statement := parent(store):
            case ast.Assign(targets=[_], value=value) | ast.AnnAssign(value=ast.expr() as value) if is_self(
                store.value
            ):
                edits.append(
                    replace(statement, *register_buffer(store.value, quoted(attribute.name, store), value))
                )
            case _:
                return None
    return fix(*edits) if edits else None


def _holds_only_tensors(attribute: Attribute) -> bool:
    """Whether the attribute is always a tensor or None, as a buffer must be.

    An argument may be anything, since callers outside the project can pass a list or a number.
    """
    project = attribute.project
    stores = [node for node in attribute.accesses if isinstance(node.ctx, ast.Store)]
    others = (n for n in project.attributes(attribute.name) if not is_load(n) and not is_self(n.value))
    stores += [node for node in others if UNKNOWN in project.infer(node.value)]
    names = (value for value in map(assigned_value, stores) if isinstance(value, ast.Name))
    is_passed = any(isinstance(binding, ast.arg) for name in names for binding in scopes.bindings(name))
    is_taken = any(
        project.classes.members(cls, attribute.name) for cls in project.classes.family(attribute.cls)
    )
    values = project.inference.union(stores) - {NONE}
    is_plain = all(isinstance(value, Tensor) and value.role != "parameter" for value in values)
    return is_plain and not is_passed and not is_taken and not attribute.name.startswith("__")


def _first_stores(attribute: Attribute) -> list[ast.Attribute]:
    """The assignments that may run first. Later ones need no change, since they assign to the buffer."""
    stores = attribute.stores
    in_constructor = [store for store in stores if is_constructor(method_around(store))]
    builders = {method_around(store) for store in in_constructor}
    if len(builders) == 1 and parent(parent(first := in_constructor[0])) in builders:
        calls = attribute.project.calls
        earlier = (call for call in within(parent(parent(first)), ast.Call) if start(call) < start(first))
        reached = calls.reach(target.node for call in earlier for target in calls.targets(call))
        if not any(method_around(store) in reached for store in stores):
            return [first]
    return stores if in_constructor == stores or len(stores) == 1 else []


def _set_by_name(project: Project) -> Iterator[Diagnosis]:
    """Finds `setattr(self, name, tensor)` in a class whose `forward` reads it with `getattr`."""
    for call in project.calls_to("setattr"):
        method = method_around(call)
        if len(call.args) != 3 or not is_self(call.args[0]) or not method or runs_on_replica(project, call):
            continue
        cls, values = parent(method), project.infer(call.args[2])
        if (
            not isinstance(cls, ast.ClassDef)
            or not project.classes.is_module(cls)
            or method.name != "__init__"
        ):
            continue
        if not all(isinstance(v, Tensor) and v.role == "constant" and v.shape != "scalar" for v in values):
            continue
        lookups = [
            found for node in ast.walk(cls) if (found := _lookup(node)) and runs_on_replica(project, found)
        ]
        if Flow(project, lookups).needs_replica_device:
            edit = replace(call, *register_buffer(*call.args))
            message = (
                "this plain tensor stays on one device when the module is replicated; the fix makes "
                "it a non-persistent buffer"
            )
            risk = (
                "cannot have a dot in its name"
                if _may_have_dot(call.args[1])
                else risk_in_class(project, cls)
            )
            yield Diagnosis(call, message + f", which {risk}" * bool(risk), fix(edit, safe=not risk))


def _may_have_dot(name: ast.AST) -> bool:
    """Whether a name is built from a float, a dotted string or a name from `named_parameters` or similar."""

    def step(node: ast.AST) -> Iterable[ast.AST]:
        if isinstance(node, ast.Name) and is_load(node):
            return (source for binding in scopes.bindings(node) for source in _sources(binding))
        return ast.iter_child_nodes(node)

    return any(
        last_name(part).startswith("named_") or (isinstance(part, ast.Constant) and "." in str(part.value))
        for part in reachable([name], step)
    )


def _sources(binding: ast.AST) -> list[ast.expr]:
    """What a variable is assigned, defaults to or loops over. The counter of `enumerate` has no source."""
    if isinstance(binding, ast.arg):
        return list(filter(None, [scopes.default_of(binding)]))
    loop = enclosing(binding, ast.For)
    if loop is None or not inside(binding, loop.target):
        return list(filter(None, [assigned_value(binding)]))
    maker = last_name(getattr(loop.iter, "func", loop))
    is_counter = maker == "enumerate" and binding in getattr(loop.target, "elts", ())[:1]
    return [] if is_counter or maker == "range" else [loop.iter]


def _lookup(node: ast.AST) -> ast.Call | None:
    call = call_of(node) if isinstance(node, ast.Name) and node.id == "getattr" else None
    return call if call and call.args and is_self(call.args[0]) else None


RULE = Rule(
    name="tensor-attribute",
    group="replication",
    title="Register plain tensor attributes as buffers",
    finds="""A tensor in a plain attribute of a module, which `forward` combines with its inputs or weights. A
        tensor that `forward` moves first, and a 0-dim CPU tensor, work on any GPU and are left alone.""",
    why="""A replica gets its own parameters and buffers, but shares every other attribute with the
        original. So this tensor stays on the first GPU, or on the CPU.""",
    error=DEVICE_MISMATCH,
    remedy="""The tensor becomes a non-persistent buffer, so checkpoints keep their keys. An attribute
        that also holds other values is declared `Replicated`, as in
        [tensor-container](tensor-container.md). Where a buffer could change results, the tensor is moved
        where `forward` uses it instead: if NumPy or other code needs it on the CPU, or the project
        casts the model to a narrower type, scripts it or overwrites its `buffers()`. If that cannot be
        done, the buffer is an unsafe fix.""",
    example=Example(
        """
        import torch

        class Taper(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.window = torch.hann_window(8)

            def forward(self, x):
                return x * self.window
        """,
        """
        import torch

        class Taper(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("window", torch.hann_window(8), persistent=False)

            def forward(self, x):
                return x * self.window
        """,
    ),
    find=find,
)

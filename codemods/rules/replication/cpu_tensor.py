import ast
from collections.abc import Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import class_around, is_self
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Class, Namespace, Tensor
from codemods.analysis.pytorch.device_moves import changes_default_device, is_device_aware
from codemods.analysis.pytorch.replica_tensors import is_on_replica_device
from codemods.analysis.pytorch.replicas import replica_calls, replica_functions
from codemods.analysis.pytorch.tensor_flow import Flow
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module, per_file
from codemods.analysis.source.syntax import (
    Def,
    assigned_value,
    function_of,
    guards,
    is_load,
    last_name,
    module_of,
    parent,
    text,
)
from codemods.editing.edits import Edit, fix, replace
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.helpers.replica_device import move_to_replica

_BLOCKS = torch_api.words("body orelse finalbody handlers cases")
_EXPORTING = ("is_tracing", "is_in_onnx_export", "is_exporting")


def find(project: Project) -> Iterator[Diagnosis]:
    changes_default = project.fact(changes_default_device)
    for call in project.fact(replica_calls):
        if _makes_cpu_tensor(project, call) and (not changes_default or last_name(call.func) == "from_numpy"):
            yield from _diagnosis(project, call, "this tensor is made on the CPU", on_host=True)
        elif torch_api.cpu_cast(call):
            yield from _diagnosis(project, call, "this cast also moves the tensor to the CPU", on_host=True)
    for node in _shared_tensors(project):
        tensors = [value for value in project.infer(node) if isinstance(value, Tensor)]
        on_host = all(tensor.on_host for tensor in tensors)
        yield from _diagnosis(
            project, node, f"`{text(node)}` is a global or class variable on one device", on_host
        )


def _makes_cpu_tensor(project: Project, call: ast.Call) -> bool:
    name = last_name(call.func)
    if name not in torch_api.FACTORIES and not torch_api.LEGACY_FACTORY.match(f"torch.{name}"):
        return False
    if any(word.arg in (None, "out") for word in call.keywords) or (
        name in ("tensor", "as_tensor") and _takes_tensor_or_number(project, call)
    ):
        return False
    return all(isinstance(value, Tensor) and value.on_host for value in project.infer(call))


def _takes_tensor_or_number(project: Project, call: ast.Call) -> bool:
    """Whether the data of `torch.tensor(data)` may be a tensor or a number, and not a list or an array.

    A tensor keeps its device, and a 0-dim CPU tensor can be combined with tensors on any GPU.
    """
    values = project.infer(call.args[0]) if call.args else ()
    return not all(getattr(value, "kind", "") in ("list", "tuple", "array") for value in values)


def _shared_tensors(project: Project) -> Iterator[ast.expr]:
    """The reads in `forward` of global and class-level tensors."""
    names = {name for module in project.modules for name in _shared_names(module)}
    bodies = dict.fromkeys(project.fact(replica_functions))
    reads: list[ast.Name | ast.Attribute] = []
    for module in dict.fromkeys(map(module_of, bodies)):
        for name in sorted(names.intersection(module.names)):
            variables = (node for node in module.names[name] if function_of(node) in bodies and is_load(node))
            reads += [node for node in variables if not any(map(function_of, scopes.bindings(node)))]
        for name in sorted(names.intersection(module.attributes)):
            members = (node for node in module.attributes[name] if function_of(node) in bodies)
            reads += [node for node in members if is_load(node) and _is_static(project, node)]
    return (node for node in reads if all(isinstance(value, Tensor) for value in project.infer(node)))


@per_file
def _shared_names(module: Module) -> set[str]:
    """The variables that a file assigns outside its functions, except those that are given a literal."""
    names, queue = set[str](), list[ast.AST](module.tree.body)
    for node in queue:
        if isinstance(node, ast.Assign) and not isinstance(node.value, ast.Constant):
            names.update(target.id for target in node.targets if isinstance(target, ast.Name))
        elif not isinstance(node, Def) and not _BLOCKS.isdisjoint(node._fields):
            queue += [inner for field in _BLOCKS.intersection(node._fields) for inner in getattr(node, field)]
    return names


def _is_static(project: Project, node: ast.Attribute) -> bool:
    """Whether an attribute is a variable of a class or of a Python module, and not of an instance."""
    cls = class_around(node)
    if cls and is_self(node.value):
        family = project.classes.family(cls)
        return bool(project.classes.members(cls, node.attr)) and not project.classes.stores(family, node.attr)
    return isinstance(node.value, ast.Name) and all(
        isinstance(v, Class | Namespace) for v in project.infer(node.value)
    )


def _diagnosis(project: Project, node: ast.expr, problem: str, on_host: bool) -> Iterator[Diagnosis]:
    flow = Flow(project, [node], on_host)
    is_needed = flow.gpu_operations or (flow.needs_replica_device and _is_filled(project, node))
    if is_needed and not is_device_aware(node) and not _is_only_exported(project, node):
        edits = _cast_in_place(project, node, flow) or move_to_replica(project, node, flow)
        remedy = "the fix puts it on that GPU" if edits else "move it with `.to(x.device)`"
        yield Diagnosis(
            node,
            f"{problem}, but a replica needs it on its own GPU; {remedy}",
            fix(*edits) if edits else None,
        )


def _cast_in_place(project: Project, node: ast.expr, flow: Flow) -> list[Edit]:
    """Turns `x.type(torch.FloatTensor)` into `x.float()`, if `x` is on the replica's GPU already."""
    match node:
        case ast.Call(func=ast.Attribute(value=tensor)) if method := torch_api.cpu_cast(node):
            if is_on_replica_device(project, tensor) and not flow.needs_host:
                return [replace(node, tensor, f".{method}()")]
    return []


def _is_only_exported(project: Project, node: ast.AST, depth: int = 4) -> bool:
    """Whether code runs only while a model is traced or exported, which is done without replicas."""
    if any(
        holds and last_name(getattr(test, "func", test)).endswith(_EXPORTING) for test, holds in guards(node)
    ):
        return True
    function = function_of(node)
    callers = project.calls.callers(function) if function and depth else []
    return bool(callers) and all(_is_only_exported(project, call, depth - 1) for call, _ in callers)


def _is_filled(project: Project, node: ast.expr) -> bool:
    """Whether GPU results are copied into a tensor. If not, it may be meant to prepare data on the CPU."""
    items = map(parent, project.containers.references(node))
    values = (assigned_value(item) for item in items if isinstance(item, ast.Subscript) and not is_load(item))
    return any(value and is_on_replica_device(project, value) for value in values)


RULE = Rule(
    name="cpu-tensor",
    group="replication",
    title="Put the tensors that forward makes on the replica's device",
    finds="""A tensor that `forward` creates without a device, casts with `.type(torch.FloatTensor)`, or
        takes from a global or class variable, and then combines with its inputs or weights, or fills and
        returns. Indices, 0-dim tensors, tensors that are moved later and code that runs only under tracing
        are left alone.""",
    why="The tensor is always on the CPU, or on the same GPU, but each replica runs on its own GPU.",
    error=DEVICE_MISMATCH.replace("cuda:1", "cpu"),
    remedy="""The tensor is created on, or moved to, the device of a tensor that it is combined with. If there
        is none, the module's device is used. A cast of a tensor that is there already becomes `.float()`.""",
    example=Example(
        """
        import torch

        class Positions(torch.nn.Module):
            def forward(self, x):
                return x + torch.arange(x.size(1))
        """,
        """
        import torch

        class Positions(torch.nn.Module):
            def forward(self, x):
                return x + torch.arange(x.size(1), device=x.device)
        """,
    ),
    find=find,
)

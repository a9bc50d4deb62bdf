import ast
import re
from collections.abc import Iterator

from codemods.analysis import scopes, torch_api
from codemods.analysis.classes import class_of, method_around, own_attribute
from codemods.analysis.flow import Flow
from codemods.analysis.placed import is_placed
from codemods.analysis.project import Project
from codemods.analysis.syntax import (
    argument,
    assigned_value,
    decorated,
    function_of,
    last_name,
    parent,
    returned,
    text,
)
from codemods.analysis.values import UNKNOWN, External, Made, Plain, Tensor, Values
from codemods.editing.edits import fix, replace
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.devices import device_beside, device_of_module

_SETTINGS = re.compile(r"_?(args?|opts?|options|cfg|conf|configs?|hp|hparams|settings|flags)", re.IGNORECASE)


def find(project: Project) -> Iterator[Diagnosis]:
    sites = [(call, device) for call in project.calls.made_on_replica if (device := _device_argument(call))]
    sites = [(call, device) for call, device in sites if _is_fixed(project, device, set())]
    for call, device in sites:
        scope = class_of(method_around(call)) or function_of(call)
        beside = [
            other for _, other in sites if (class_of(method_around(other)) or function_of(other)) is scope
        ]
        if _is_model_parallel(beside) or any(map(project.classes.is_layer, project.infer(call))):
            continue
        message = f"`{text(device)}` names one device, but each replica runs on its own"
        flow = Flow(project, [call])
        code = device_beside(project, flow, call) or device_of_module(project, call, (device,))
        if code:
            yield Diagnosis(device, f"{message}; the fix uses the replica's", fix(replace(device, *code)))
        else:
            yield Diagnosis(device, f"{message}; use the device of an input tensor")


def _device_argument(call: ast.Call) -> ast.expr | None:
    method = call.func.attr if isinstance(call.func, ast.Attribute) else ""
    device = argument(call, 0 if method in ("to", "cuda") else None, "device")
    return device if device and (method != "to" or torch_api.moves(method, call)) else None


def _is_model_parallel(devices: list[ast.expr]) -> bool:
    """A module that spreads itself over several GPUs means them."""
    spellings = {re.sub(r"\D", "", text(node)) for node in devices} - {""}
    return len(spellings) > 1 or any(
        isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant) for node in devices
    )


def _is_fixed(project: Project, node: ast.AST, seen: set[ast.AST]) -> bool:
    """Whether a device was chosen before the replica existed, and is not the bare "cuda"."""
    if node in seen:
        return False
    seen.add(node)
    if not project.calls.runs_on_replica(node):
        return _names_one_device(project.infer(node), is_stored=True)
    match node:
        case ast.Name(ctx=ast.Load()):
            sources: list[ast.AST] = [*scopes.bindings(node)]
        case ast.Name():
            sources = [value] if (value := assigned_value(node)) else []
        case ast.arg():
            passed = project.calls.passed_to(node)[0]
            sources = [
                value
                for value in passed
                if project.calls.runs_on_replica(value) and not isinstance(parent(value), ast.arguments)
            ]
        case ast.IfExp(body=first, orelse=second):
            sources = [first, second]
        case ast.Call(args=[first, *rest]) if "torch.device" in project.names(node.func):
            sources = [rest[0] if rest else first]
        case ast.Attribute() | ast.Subscript():
            return _is_stored(project, node, seen)
        case ast.Constant():
            return _names_one_device(project.infer(node), is_stored=False)
        case ast.JoinedStr() | ast.BinOp() | ast.Call(func=ast.Attribute(attr="format")):
            sources = [part for part in ast.walk(node) if own_attribute(part)]
        case _:
            return False
    return any(_is_fixed(project, source, seen) for source in sources)


def _is_stored(project: Project, node: ast.Attribute | ast.Subscript, seen: set[ast.AST]) -> bool:
    classes, cls = project.classes, class_of(method_around(node))
    if cls and (name := own_attribute(node)):
        if getters := [m for m in classes.methods(cls, name) if decorated(m, "property")]:
            return any(_is_fixed(project, result, seen) for getter in getters for result in returned(getter))
        stores = classes.stores(classes.family(cls), name)
        if written := [store for store in stores if project.calls.runs_on_replica(store)]:
            return any(_is_fixed(project, assigned_value(store) or store, seen) for store in written)
        return bool(stores) and _names_one_device(project.infer(node), is_stored=True)
    owners = project.infer(node.value)
    if any(isinstance(owner, Tensor) for owner in owners) or is_placed(project, node.value):
        return False
    is_setting = any(_SETTINGS.fullmatch(last_name(part)) for part in ast.walk(node.value)) or any(
        isinstance(owner, Made) and "parse_args" in owner.name for owner in owners
    )
    is_index = isinstance(node, ast.Subscript) and re.search("gpu|device", last_name(node.value))
    return bool(is_setting or is_index or UNKNOWN not in owners) and _names_one_device(
        project.infer(node), is_stored=True
    )


def _names_one_device(values: Values, is_stored: bool) -> bool:
    """A stored device that is unknown, or only ever seen as the CPU, is whatever its user passes."""
    if any(
        isinstance(v, Tensor) or (isinstance(v, External) and v.name.startswith("torch.")) for v in values
    ):
        return False  # a dtype, or a tensor to copy it from
    kinds = {torch_api.device(value).kind for value in values if value != Plain("none")}
    return "fixed" in kinds or (is_stored and bool(kinds) and ("unknown" in kinds or "current" not in kinds))


RULE = Rule(
    name="fixed-device",
    group="replication",
    title="Use the replica's device, not a fixed one",
    finds="""`"cuda:0"`, `.cuda(0)`, a saved `self.device` or a global device in code that `forward` reaches. A bare `.cuda()`
        or `"cuda"` means the current device, which is the replica's own, and is left alone. So is a module that spreads
        itself over several GPUs.""",
    why="The device was chosen before the replicas existed, so all of them put the tensor on the same GPU.",
    error=DEVICE_MISMATCH,
    remedy="""The device is taken from a tensor that the value is combined with. Failing that, `device_of` gives the replica's
        device, and the old one on a module that is no replica.""",
    example=Example(
        """
        import torch

        class Jitter(torch.nn.Module):
            def forward(self, x):
                return x + torch.randn(x.shape, device="cuda:0")
        """,
        """
        import torch

        class Jitter(torch.nn.Module):
            def forward(self, x):
                return x + torch.randn(x.shape, device=x.device)
        """,
    ),
    find=find,
)

import ast
import re
from collections.abc import Iterator
from functools import partial

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import class_around
from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.device_arguments import fixed_origins
from codemods.analysis.pytorch.device_sources import Calls, is_independently_on_replica
from codemods.analysis.pytorch.replicas import replica_calls, runs_on_replica
from codemods.analysis.pytorch.tensor_flow import Flow
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import argument, call_taking, function_of, last_name, text
from codemods.editing.edits import Fix, fix, replace
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.helpers.replica_device import device_beside, device_of_module


def find(project: Project) -> Iterator[Diagnosis]:
    sites: dict[ast.AST | None, list[tuple[ast.Call, ast.expr, list[ast.expr]]]] = {}
    for call in project.fact(replica_calls):
        device = torch_api.device_argument(call)
        origins = list(fixed_origins(project, device)) if device else []
        if device and origins and _belongs_on_replica(project, call, device, origins):
            sites.setdefault(class_around(call) or function_of(call), []).append((call, device, origins))
    for beside in sites.values():
        if not _is_model_parallel([origin for _, _, origins in beside for origin in origins]):
            for call, device, origins in beside:
                found = _own_device(project, call, device, origins)
                remedy = "the fix uses the replica's" if found else "use the device of an input tensor"
                yield Diagnosis(
                    device,
                    f"`{text(device)}` names one device, but each replica runs on its own; {remedy}",
                    found,
                )


def _belongs_on_replica(project: Project, call: ast.Call, device: ast.expr, origins: list[ast.expr]) -> bool:
    """What is made on a device that may be the CPU can be meant for it, as random parameters often are."""
    if any(map(project.classes.is_layer, project.infer(call))):
        return False
    if _is_surely_meant(project, call, device, origins):
        return True
    is_own = _stays_beside(project, call)

    def is_beside(other: ast.Call) -> bool:
        return is_own and _stays_beside(project, other)

    contexts = _calls_that_pass(project, device)
    return any(
        Flow(project, [call], makes_on_same_device=is_beside, entered=calls).gpu_operations
        for calls in contexts
    )


def _calls_that_pass(project: Project, device: ast.expr) -> list[Calls]:
    """A helper that is told a device has other callers too, to which this device means nothing."""
    match scopes.bindings(device) if isinstance(device, ast.Name) else None:
        case [ast.arg() as parameter] if function_of(parameter) is function_of(device):
            given = filter(partial(runs_on_replica, project), project.calls.passed_to(parameter)[0])
            passed = (node for node in given if any(fixed_origins(project, node)))
            return [(call,) for call in map(call_taking, passed) if call] or [()]
    return [()]


def _is_surely_meant(project: Project, call: ast.Call, device: ast.expr, origins: list[ast.expr]) -> bool:
    """Whether a device is known to be a GPU, or a call does nothing but move a tensor there."""
    is_gpu = any(torch_api.device(value).kind == "fixed" for value in project.inference.union(origins))
    return is_gpu or call.args[:1] == [device]


def _stays_beside(project: Project, call: ast.Call) -> bool:
    """Whether a call makes a tensor on a stored device that may be the CPU, and not out of the replica's."""
    if not _may_be_on_host(project, call):
        return False
    is_copy = last_name(call.func) in ("tensor", "as_tensor")
    moved = argument(call, 0) if is_copy else getattr(call.func, "value", None)
    return not moved or not is_independently_on_replica(project, moved, (), partial(_may_be_on_host, project))


def _may_be_on_host(project: Project, node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or not (device := torch_api.device_argument(node)):
        return False
    origins = list(fixed_origins(project, device))
    return bool(origins) and not _is_surely_meant(project, node, device, origins)


def _own_device(project: Project, call: ast.Call, device: ast.expr, origins: list[ast.expr]) -> Fix | None:
    # Off a replica `device_of` is sure to change nothing, so only a spelled-out device prefers a neighbour's.
    is_spelled_out = origins == [device] and not isinstance(device, ast.Name | ast.Attribute | ast.Subscript)
    if is_spelled_out and (code := device_beside(project, Flow(project, [call]), call)):
        return fix(replace(device, *code))
    codes = {origin: device_of_module(project, origin, (origin,)) for origin in origins}
    if all(codes.values()):
        return fix(*(replace(origin, *code) for origin, code in codes.items() if code))
    code = device_beside(project, Flow(project, [call]), call)
    return fix(replace(device, *code)) if code else None


def _is_model_parallel(devices: list[ast.expr]) -> bool:
    """A module that spreads itself over several GPUs means them."""
    spellings = {re.sub(r"\D", "", text(node)) for node in devices} - {""}
    return len(spellings) > 1 or any(
        isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant) for node in devices
    )


RULE = Rule(
    name="fixed-device",
    group="replication",
    title="Use the replica's device, not a fixed one",
    finds="""`"cuda:0"`, `.cuda(0)`, a saved `self.device` or a global device in code that `forward`
        reaches. A bare `.cuda()` or `"cuda"` means the current device, which is the replica's
        own, and is left alone. So is a module that spreads itself over several GPUs, and what is
        made on a saved device that may be the CPU and meets only other tensors from there.""",
    why="""The device was chosen before the replicas existed, so all of them put the tensor on the
        same GPU.""",
    error=DEVICE_MISMATCH,
    remedy="""`device_of` gives the replica's device, and the old one on a module that is no replica. A
        device that is spelled out, or used outside a module, is taken from a tensor that the value is
        combined with.""",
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

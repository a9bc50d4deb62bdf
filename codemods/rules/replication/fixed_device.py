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
from codemods.rules.replication.helpers.replica_device import device_of_module, device_of_operand


def find(project: Project) -> Iterator[Diagnosis]:
    sites: dict[ast.AST | None, list[tuple[ast.Call, ast.expr, list[ast.expr]]]] = {}
    for call in project.fact(replica_calls):
        device = torch_api.device_argument(call)
        origins = list(fixed_origins(project, device)) if device else []
        if device and origins and _belongs_on_replica(project, call, device, origins):
            sites.setdefault(class_around(call) or function_of(call), []).append((call, device, origins))
    for in_one_class in sites.values():
        if not _is_model_parallel([origin for _, _, origins in in_one_class for origin in origins]):
            for call, device, origins in in_one_class:
                found = _use_replica_device(project, call, device, origins)
                remedy = "the fix uses the replica's device" if found else "use the device of an input tensor"
                yield Diagnosis(
                    device,
                    f"`{text(device)}` is a fixed device, but each replica runs on its own GPU; {remedy}",
                    found,
                )


def _belongs_on_replica(project: Project, call: ast.Call, device: ast.expr, origins: list[ast.expr]) -> bool:
    """Whether the tensor that a call puts on a fixed device is needed on the replica's GPU.

    A device that may be the CPU can be intended, as it often is for random augmentation parameters. It counts
    only if the tensor is combined with one on the replica's GPU.
    """
    if any(map(project.classes.is_layer, project.infer(call))):
        return False
    if _is_gpu_or_move(project, call, device, origins):
        return True
    is_on_saved_device = _is_made_on_saved_device(project, call)

    def is_on_same_device(other: ast.Call) -> bool:
        return is_on_saved_device and _is_made_on_saved_device(project, other)

    contexts = _calls_that_pass(project, device)
    return any(
        Flow(project, [call], makes_on_same_device=is_on_same_device, entered=calls).gpu_operations
        for calls in contexts
    )


def _calls_that_pass(project: Project, device: ast.expr) -> list[Calls]:
    """If the device is a parameter, the calls that pass a fixed one. Each is analysed separately."""
    match scopes.bindings(device) if isinstance(device, ast.Name) else None:
        case [ast.arg() as parameter] if function_of(parameter) is function_of(device):
            given = filter(partial(runs_on_replica, project), project.calls.passed_to(parameter)[0])
            passed = (node for node in given if any(fixed_origins(project, node)))
            return [(call,) for call in map(call_taking, passed) if call] or [()]
    return [()]


def _is_gpu_or_move(project: Project, call: ast.Call, device: ast.expr, origins: list[ast.expr]) -> bool:
    """Whether the device is known to be a GPU, or the call is a plain `.to(device)`."""
    is_gpu = any(torch_api.device(value).kind == "fixed" for value in project.inference.union(origins))
    return is_gpu or call.args[:1] == [device]


def _is_made_on_saved_device(project: Project, call: ast.Call) -> bool:
    """Whether a call creates a tensor on a saved device that may be the CPU, not from a replica's tensor."""
    if not _may_be_on_cpu(project, call):
        return False
    is_copy = last_name(call.func) in ("tensor", "as_tensor")
    moved = argument(call, 0) if is_copy else getattr(call.func, "value", None)
    return not moved or not is_independently_on_replica(project, moved, (), partial(_may_be_on_cpu, project))


def _may_be_on_cpu(project: Project, node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or not (device := torch_api.device_argument(node)):
        return False
    origins = list(fixed_origins(project, device))
    return bool(origins) and not _is_gpu_or_move(project, node, device, origins)


def _use_replica_device(
    project: Project, call: ast.Call, device: ast.expr, origins: list[ast.expr]
) -> Fix | None:
    # `device_of` changes nothing outside a replica, so prefer it. A literal becomes the plainer `x.device`.
    is_literal = origins == [device] and not isinstance(device, ast.Name | ast.Attribute | ast.Subscript)
    if is_literal and (code := device_of_operand(project, Flow(project, [call]), call)):
        return fix(replace(device, *code))
    codes = {origin: device_of_module(project, origin, (origin,)) for origin in origins}
    if all(codes.values()):
        return fix(*(replace(origin, *code) for origin, code in codes.items() if code))
    code = device_of_operand(project, Flow(project, [call]), call)
    return fix(replace(device, *code)) if code else None


def _is_model_parallel(devices: list[ast.expr]) -> bool:
    """Whether a module names several GPUs, and so splits itself across them on purpose."""
    spellings = {re.sub(r"\D", "", text(node)) for node in devices} - {""}
    return len(spellings) > 1 or any(
        isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant) for node in devices
    )


RULE = Rule(
    name="fixed-device",
    group="replication",
    title="Use the replica's device, not a fixed one",
    finds="""`"cuda:0"`, `.cuda(0)`, a saved `self.device` or a global device in code that `forward` reaches.
        A bare `.cuda()` or `"cuda"` means the current device, which is the replica's own, and is left alone.
        So are model-parallel modules, and tensors on a saved device that may be the CPU, if they are combined
        only with each other.""",
    why="""The device was chosen before the replicas existed, so all of them put the tensor on the
        same GPU.""",
    error=DEVICE_MISMATCH,
    remedy="""`device_of` returns the replica's device, or the old device if the module is not a replica. A
        literal device, or one outside a module, is replaced by the device of a tensor that the value is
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

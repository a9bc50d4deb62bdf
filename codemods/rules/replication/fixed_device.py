import ast
import re
from collections.abc import Iterator

from codemods.analysis import torch_api
from codemods.analysis.classes import class_around
from codemods.analysis.devices import device_argument, fixed_origins
from codemods.analysis.flow import Flow
from codemods.analysis.project import Project
from codemods.analysis.syntax import (
    function_of,
    text,
)
from codemods.editing.edits import Fix, fix, replace
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.devices import device_beside, device_of_module


def find(project: Project) -> Iterator[Diagnosis]:
    sites: dict[ast.AST | None, list[tuple[ast.Call, ast.expr, list[ast.expr]]]] = {}
    for call in project.calls.made_on_replica:
        device = device_argument(call)
        origins = list(fixed_origins(project, device)) if device else []
        if device and origins and _belongs_on_replica(project, call, device):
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


def _belongs_on_replica(project: Project, call: ast.Call, device: ast.expr) -> bool:
    """What is made on a device that may be the CPU can be meant for it, as random parameters often are."""
    if any(map(project.classes.is_layer, project.infer(call))):
        return False
    is_gpu = any(torch_api.device(value).kind == "fixed" for value in project.infer(device))
    return is_gpu or call.args[:1] == [device] or bool(Flow(project, [call]).meetings)


def _own_device(project: Project, call: ast.Call, device: ast.expr, origins: list[ast.expr]) -> Fix | None:
    if origins == [device] and (code := device_beside(project, Flow(project, [call]), call)):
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
        own, and is left alone. So is a module that spreads itself over several GPUs.""",
    why="""The device was chosen before the replicas existed, so all of them put the tensor on the
        same GPU.""",
    error=DEVICE_MISMATCH,
    remedy="""The device is taken from a tensor that the value is combined with. Failing that,
        `device_of` gives the replica's device, and the old one on a module that is no replica.""",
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

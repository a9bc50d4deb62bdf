"""Finds devices in `forward` that were chosen outside it, and so are the same GPU on every replica.

self.device = torch.device("cuda:0")        # in __init__
mask = torch.ones(3, device=self.device)    # in forward
"""

import ast
import re
from collections.abc import Iterator, Sequence
from functools import partial

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import class_around, own_attribute
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import NONE, UNKNOWN, External, Made, Tensor
from codemods.analysis.pytorch.replica_tensors import is_on_replica_device
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import assigned_value, decorated, last_name, parent, returned, text

_SETTINGS = re.compile(r"_?(args?|opts?|options|cfg|conf|configs?|hp|hparams|settings|flags)", re.IGNORECASE)
_NAMES_A_DEVICE = re.compile(r"dev|gpu|cuda|rank", re.IGNORECASE)


def fixed_origins(project: Project, device: ast.expr) -> Iterator[ast.expr]:
    """The expressions in `forward` through which a fixed device reaches this argument."""
    queue: list[ast.AST] = [device]
    for node in queue:
        sources = _sources(project, node)
        if sources is not None:
            queue += [source for source in sources if source not in queue]
        elif isinstance(node, ast.expr) and _is_fixed(project, node):
            yield node


def _sources(project: Project, node: ast.AST) -> Sequence[ast.AST] | None:
    """One step back within the code that replicas run. None if the value comes from outside that."""
    on_replica = partial(runs_on_replica, project)
    match node:
        case ast.Name(ctx=ast.Load()):
            return bindings if all(map(on_replica, bindings := scopes.bindings(node))) else None
        case ast.Name() | ast.Attribute(ctx=ast.Store()):
            return [value] if (value := assigned_value(node)) else []
        case ast.arg():
            passed = project.calls.passed_to(node)[0]
            return [
                value
                for value in passed
                if on_replica(value) and not isinstance(parent(value), ast.arguments)
            ]
        case ast.IfExp(body=first, orelse=second):
            return [first, second]
        case ast.Attribute(attr=name) if own_attribute(node) and (cls := class_around(node)):
            getters = [
                method for method in project.classes.methods(cls, name) if decorated(method, "property")
            ]
            written = filter(on_replica, project.classes.stores(project.classes.family(cls), name))
            return [*(result for getter in getters for result in returned(getter)), *written] or None
    return None


def _is_fixed(project: Project, node: ast.expr) -> bool:
    match node:
        case ast.Call(args=[*_, last]) if "torch.device" in project.names(node.func):
            return any(fixed_origins(project, last))
        case ast.JoinedStr() | ast.BinOp() | ast.Call(func=ast.Attribute(attr="format")):
            return "cuda:" in text(node) and any(map(own_attribute, ast.walk(node)))
        case ast.Constant(value=value):
            return value is not None and torch_api.device(*project.infer(node)).kind == "fixed"
        case ast.Name():
            return _holds_one_device(project, node)
        case ast.Attribute() | ast.Subscript():
            return _is_stored(project, node) and _holds_one_device(project, node)
    return False


def _is_stored(project: Project, node: ast.Attribute | ast.Subscript) -> bool:
    """Whether this is a stored device, as `self.device` and `args.device` are, and not a tensor's."""
    if own_attribute(node):
        return True
    owners = project.infer(node.value)
    if any(isinstance(owner, Tensor) for owner in owners) or is_on_replica_device(project, node.value):
        return False
    if all(isinstance(owner, Made) and runs_on_replica(project, owner.call) for owner in owners):
        return False  # another library's result, which may well be a tensor
    if UNKNOWN not in owners or any(
        isinstance(owner, Made) and "parse_args" in owner.name for owner in owners
    ):
        return True
    is_listed = isinstance(node, ast.Subscript) and _NAMES_A_DEVICE.search(last_name(node.value))
    return bool(is_listed) or any(_SETTINGS.fullmatch(last_name(part)) for part in ast.walk(node.value))


def _holds_one_device(project: Project, node: ast.expr) -> bool:
    """Whether a stored value names one device.

    One that is unknown, or is only ever seen to be the CPU, counts: users may pass any GPU for it.
    """
    values = project.infer(node) - {NONE}
    if any(
        isinstance(v, Tensor) or (isinstance(v, External) and v.name.startswith("torch.")) for v in values
    ):
        return False  # a dtype, or a tensor to copy it from
    if any(isinstance(v, External) and v.name.endswith("PreTrainedModel().device") for v in values):
        return False  # a property that looks at the replica's own tensors
    kinds = {torch_api.device(value).kind for value in values}
    if "unknown" in kinds:
        return "fixed" in kinds or bool(_NAMES_A_DEVICE.search(text(node)))
    return "fixed" in kinds or kinds == {"cpu"}

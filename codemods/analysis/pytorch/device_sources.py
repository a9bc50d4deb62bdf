"""Whether a tensor is on the replica's GPU regardless of where a given other tensor is.

x + self.mask                             # `x` is, so `self.mask` must be there too
torch.ones(3).to(self.mask.device) + self.mask    # this one only follows the mask
"""

import ast
from collections.abc import Callable
from typing import NamedTuple

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Tensor
from codemods.analysis.pytorch.replica_tensors import ReplicaTensors
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    argument,
    arguments,
    assigned_value,
    function_of,
    is_spread,
    last_name,
)

Calls = tuple[ast.Call, ...]
"""A call stack, the innermost call last."""

_MAX_STEPS = 400


class _Query(NamedTuple):
    node: ast.AST
    calls: Calls
    is_device: bool


def is_independently_on_replica(
    project: Project, node: ast.AST, calls: Calls, shares_device: Callable[[ast.AST], bool]
) -> bool:
    """As `is_on_replica_device` within a call stack, ignoring the nodes for which `shares_device` holds."""
    stack = [_Query(node, calls, False)]
    seen = set(stack)
    while stack and len(seen) < _MAX_STEPS:
        query = stack.pop()
        if not (query.is_device or project.fact(ReplicaTensors).holds_for(query.node)) or shares_device(
            query.node
        ):
            continue
        sources = _of_device(project, query, shares_device) if query.is_device else _of_tensor(project, query)
        if sources is None:
            return True
        stack += (fresh := [source for source in sources if source not in seen])
        seen.update(fresh)
    return bool(stack)


def _of_tensor(project: Project, query: _Query) -> list[_Query] | None:
    """The tensors and devices that decide where a tensor is. None if it is on the replica's GPU."""
    node, calls, _ = query
    sources = project.fact(ReplicaTensors).sources(node)
    if isinstance(sources, bool):
        if not isinstance(node, ast.Call):
            return None
        device = argument(node, 0) if last_name(node.func) == "type_as" else torch_api.device_argument(node)
        return [_Query(device, calls, True)] if device else None
    if isinstance(node, ast.arg):
        return _passed(project, node, query)
    if isinstance(node, ast.Call) and sources and function_of(sources[0]) is not function_of(node):
        calls = calls if node in calls else (*calls, node)
    return [_Query(source, calls, False) for source in sources]


def _of_device(
    project: Project, query: _Query, shares_device: Callable[[ast.AST], bool]
) -> list[_Query] | None:
    """What a device is taken from. None if that is not known, which counts as the replica's GPU."""
    sources: list[ast.AST | None] = []
    match query.node:
        case ast.Attribute(attr="device", value=tensor):
            if project.fact(ReplicaTensors).holds_for(tensor):
                return [_Query(tensor, query.calls, False)]
            on_host = all(isinstance(value, Tensor) and value.on_host for value in project.infer(tensor))
            return [] if shares_device(tensor) or (on_host and isinstance(tensor, ast.Name)) else None
        case ast.arg() as parameter:
            return _passed(project, parameter, query) or None
        case ast.Name() as name:
            sources = [b if isinstance(b, ast.arg) else assigned_value(b) for b in scopes.bindings(name)]
        case ast.IfExp(body=first, orelse=second):
            sources = [first, second]
        case ast.Constant(value=None | "cpu"):
            return []
    traced = [query._replace(node=source) for source in sources if source]
    return traced if traced and None not in sources else None


def _passed(project: Project, parameter: ast.arg, query: _Query) -> list[_Query]:
    """What a parameter is passed: by the call on top of the stack, or else by all of its callers."""
    for call in query.calls[-1:]:
        is_its_call = any(target.node is function_of(parameter) for target in project.calls.targets(call))
        if is_its_call and not is_spread(call):
            given = [node for node in arguments(call) if parameter in project.calls.receivers(node, call)]
            nodes: list[ast.expr | None] = [*given] or [scopes.default_of(parameter)]
            return [_Query(node, query.calls[:-1], query.is_device) for node in nodes if node]
    return [_Query(node, (), query.is_device) for node in project.calls.passed_to(parameter)[0]]

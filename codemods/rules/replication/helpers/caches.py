"""Finds dicts in which `forward` caches a GPU tensor under a key that does not include the device."""

import ast
import re
from dataclasses import dataclass
from functools import partial

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import is_constructor
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Container
from codemods.analysis.pytorch.replicas import replica_functions, runs_on_replica
from codemods.analysis.pytorch.tensor_flow import Flow
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    assigned_value,
    call_of,
    conditions,
    function_of,
    is_load,
    last_name,
    module_of,
    parent,
    same,
    start,
    text,
    within,
)

_NAMES_A_DEVICE = re.compile("device|gpu|cuda|ident", re.IGNORECASE)


@dataclass(frozen=True)
class Cache:
    slot: ast.Subscript
    """The `cache[key]` that is assigned to."""
    uses: list[ast.expr]
    """Each mention of the dict in that function."""
    maker: ast.Call
    """The call that puts the tensor on a GPU."""


def caches(project: Project) -> list[Cache]:
    found = []
    for module in dict.fromkeys(map(module_of, project.fact(replica_functions))):
        stores = (it for it in module.unordered(ast.Subscript) if type(it.ctx) is ast.Store)
        for slot in sorted(filter(partial(runs_on_replica, project), stores), key=start):
            body, value = function_of(slot), assigned_value(slot)
            if body is None or value is None or not conditions(slot) or names_a_device(slot.slice):
                continue
            if not (maker := gpu_call(value)):
                continue
            kind = ast.Name if isinstance(slot.value, ast.Name) else ast.Attribute
            uses: list[ast.expr] = [it for it in within(body, kind) if same(it, slot.value)]
            reads = [it for it in map(_lookup, uses) if it]
            if (
                reads
                and _outlives_the_call(project, slot.value, uses)
                and Flow(project, reads).gpu_operations
            ):
                found.append(Cache(slot, uses, maker))
    return found


def _outlives_the_call(project: Project, table: ast.expr, uses: list[ast.expr]) -> bool:
    if any(isinstance(getattr(use, "ctx", None), ast.Store) for use in uses):
        return False
    dicts = [it.node for it in project.infer(table) if isinstance(it, Container) and it.kind == "dict"]
    return bool(dicts) and all(function_of(it) is None or is_constructor(function_of(it)) for it in dicts)


def names_a_device(key: ast.expr) -> bool:
    names = (binding for name in within(key, ast.Name) for binding in scopes.bindings(name))
    return any(_NAMES_A_DEVICE.search(text(it)) for it in (key, *filter(None, map(assigned_value, names))))


def _lookup(use: ast.expr) -> ast.expr | None:
    outer = parent(use)
    if isinstance(outer, ast.Subscript) and is_load(outer):
        return outer
    return call_of(outer) if last_name(outer) == "get" else None


def gpu_call(value: ast.expr) -> ast.Call | None:
    """The call, such as `.cuda()` or `x.new_ones()`, that puts an expression's result on a GPU."""
    queue: list[ast.AST] = [value]
    for node in queue:
        for call in within(node, ast.Call):
            name, device = last_name(call.func), torch_api.device_argument(call)
            if name == "cpu" or (device and "cpu" in text(device)):
                return None
            if device or name in ("cuda", "type_as") or name.startswith("new_"):
                return call
        bindings = (it for name in within(node, ast.Name) for it in scopes.bindings(name))
        sources = (assigned_value(it) for it in bindings if function_of(it) is function_of(value))
        queue += [source for source in sources if source and source not in queue and not _is_a_size(source)]
    return None


def _is_a_size(node: ast.expr) -> bool:
    return any(it.attr in torch_api.METADATA for it in within(node, ast.Attribute)) and "torch" not in text(
        node
    )

"""Results that the replicas add to one shared object. Under torchrun each rank would have its own.

features.append(hidden)    # in forward, or in a hook
torch.cat(features)        # outside: it would have one rank's chunk only
"""

import ast
from collections.abc import Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import class_around, is_constructor, is_self, own_attribute
from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.dataflow import reads
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Container, Plain, Tensor
from codemods.analysis.pytorch.lost_state import may_be_replicated
from codemods.analysis.pytorch.replica_tensors import is_on_replica_device
from codemods.analysis.pytorch.replicas import replica_functions, runs_on_replica
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Callable,
    argument,
    arguments,
    assigned_value,
    call_of,
    function_of,
    inside,
    is_load,
    last_name,
    parent,
    root_of,
    source_of_target,
    text,
    within,
)
from codemods.rules.ddp.edits.changes import Obstacle

_REGISTRATIONS = torch_api.words(
    """register_forward_hook register_forward_pre_hook register_backward_hook register_full_backward_hook
    register_full_backward_pre_hook register_module_forward_hook register_module_forward_pre_hook"""
)
_ACCUMULATE = ("append", "appendleft", "extend", "insert")
_REMEDY = "Return the values from `forward` instead."
_Holder = ast.Name | ast.Attribute


def replica_result_obstacles(project: Project) -> list[Obstacle]:
    return [*_in_hooks(project), *_in_forward(project)]


def _in_hooks(project: Project) -> Iterator[Obstacle]:
    reason = "this hook collects values from the replicas, and each rank would see only its own chunk"
    for call in (call for module in project.modules for call in module.calls(*sorted(_REGISTRATIONS))):
        owner = project.infer(getattr(call.func, "value", call.func))
        if all(map(project.classes.is_wrapper, owner)):
            continue  # such a hook sees the whole batch
        if any(_stores_results(project, hook) for hook in project.calls.functions(argument(call, 0, "hook"))):
            yield Obstacle(call, reason, _REMEDY)


def _in_forward(project: Project) -> Iterator[Obstacle]:
    for body in project.fact(replica_functions):
        cls = class_around(body.args)
        for node in _holders(body):
            change = mutation(node) or (None if is_load(node) else node)
            if not change or not _is_shared(project, node, body) or not _depends_on_chunk(project, change):
                continue
            is_by_sample = isinstance(change, ast.Subscript) and _carries_data(project, change.slice)
            is_replicated = cls not in project.classes.modules or (cls and may_be_replicated(project, cls))
            if is_replicated and (is_by_sample or _is_read_later(project, node, body)):
                reason = f"the replicas all add to `{text(node)}`, and each rank would see only its own chunk"
                yield Obstacle(node, reason, _REMEDY)


def _holders(body: Callable) -> list[_Holder]:
    return [*within(body, ast.Name), *within(body, ast.Attribute)]


def _stores_results(project: Project, hook: Callable) -> bool:
    """Whether a hook stores values from its chunk where later code reads them."""
    for node in _holders(hook):
        in_place = call_of(parent(node)) if torch_api.is_in_place(last_name(parent(node))) else None
        change = mutation(node) or in_place or (None if is_load(node) else node)
        is_kept = change and _outlives(node, hook) and _depends_on_chunk(project, change, hook)
        if is_kept and _is_read_later(project, node, hook):
            return True
    return False


def _outlives(node: _Holder, hook: Callable) -> bool:
    """Whether a hook writes to something other than its locals, its layer's replica and its tensors."""
    root = root_of(node)
    if not isinstance(root, ast.Name) or is_self(root):
        return is_self(root)
    if not is_load(root):
        is_global = any(root.id in shared.names for shared in within(hook, ast.Global))
        return is_global or any(root.id in shared.names for shared in within(hook, ast.Nonlocal))
    bindings = scopes.bindings(root)
    if not bindings or not all(inside(binding, hook) for binding in bindings):
        return True
    from_torch = [parameter for parameter in scopes.parameters(hook) if not scopes.default_of(parameter)][-2:]
    is_container = isinstance(mutation(node), ast.Call) or (root is node and bindings[0] not in from_torch)
    return is_container and isinstance(bindings[0], ast.arg)


def _is_shared(project: Project, node: _Holder, body: Callable) -> bool:
    """Whether the replicas share an object. They do not share buffers, or what `forward` assigns."""
    cls, calls = class_around(node), project.calls
    if own_attribute(node) and cls and cls not in project.classes.modules:
        builders = calls.constructions(cls)
        return bool(builders) and not any(runs_on_replica(project, it) for it in builders)
    if isinstance(node, ast.Name) and not is_load(node):
        return any(node.id in shared.names for shared in within(body, ast.Global))
    if isinstance(node, ast.Name):
        is_old = not any(map(function_of, scopes.bindings(node)))
    else:
        same_name = (other for other in within(body, ast.Attribute) if other.attr == node.attr)
        is_old = not any(isinstance(other.ctx, ast.Store) for other in same_name)
    return is_old and any(
        isinstance(value, Container)
        or value == Plain("array")
        or (isinstance(value, Tensor) and value.on_host)
        for value in project.infer(node)
    )


def _depends_on_chunk(project: Project, change: ast.AST, hook: Callable | None = None) -> bool:
    """Whether a change stores data from the chunk. A cache of masks by size or device does not."""
    if isinstance(change, ast.Call):
        is_added = last_name(change.func) in _ACCUMULATE
        return is_added or any(_carries_data(project, given, hook) for given in arguments(change))
    value = assigned_value(change)
    return value is None or _carries_data(project, value, hook)


def _carries_data(project: Project, value: ast.AST, hook: Callable | None = None) -> bool:
    """Whether an expression depends on the values in a replica's tensors, and not just their shapes."""
    queue = [value]
    for node in queue:
        name = last_name(getattr(node, "func", node))
        if name in torch_api.METADATA or name in ("len", "get_device") or name.endswith("_like"):
            continue
        if not isinstance(node, ast.Name):
            queue += [part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.expr_context)]
            continue
        for binding in scopes.bindings(node):
            is_given = isinstance(binding, ast.arg) and not is_self(node)
            if is_given and (function_of(binding) is hook or is_on_replica_device(project, binding)):
                return True
            source = source_of_target(binding)
            queue += [source] if source and function_of(source) and source not in queue else []
    return False


def _is_read_later(project: Project, node: _Holder, writer: Callable) -> bool:
    """Whether code outside the replicas may read it. A parameter or an import is assumed to be read."""
    if isinstance(node, ast.Name):
        bindings = scopes.bindings(node)
        if not bindings or not all(isinstance(binding, ast.Name) for binding in bindings):
            return True
        found = [use for binding in bindings for use in reads(project, binding)]
        is_global = not any(map(function_of, bindings))
        found += project.calls.mentions(node.id) if is_global else []
    else:
        found = [*reads(project, node), *(n for n in project.attributes(node.attr) if not own_attribute(n))]
    loads = (read for read in found if isinstance(read, _Holder) and is_load(read))
    others = (read for read in loads if not mutation(read) or last_name(parent(read)).startswith("pop"))
    return any(
        not (inside(read, writer) or runs_on_replica(project, read) or _is_in_constructor(read))
        for read in others
    )


def _is_in_constructor(read: ast.expr) -> bool:
    return bool(own_attribute(read)) and is_constructor(function_of(read))

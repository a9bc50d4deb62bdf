import ast
from collections.abc import Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import is_self
from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.device_moves import is_device_aware
from codemods.analysis.pytorch.lost_state import may_be_replicated
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.pytorch.tensor_flow import Flow
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Def,
    assigned_value,
    call_of,
    conditions,
    function_of,
    is_load,
    last_name,
    parent,
    returned,
    root_of,
    text,
    within,
)
from codemods.editing.edits import Code, Edit, Fix, Imported, fix, replace
from codemods.rules.base import DEVICE_MISMATCH, Diagnosis, Example, Rule
from codemods.rules.replication.helpers.caches import Cache, caches, gpu_call

_PROBLEM = "caches a tensor on the first caller's GPU, and returns it to replicas on other GPUs"


def find(project: Project) -> Iterator[Diagnosis]:
    for cache in project.fact(caches):
        cls = project.classes.module_around(cache.slot)
        if cls is None or may_be_replicated(project, cls):
            found = _keyed_by_device(project, cache)
            remedy = "the fix adds the device to its key" if found else "add the device to its key"
            yield Diagnosis(cache.slot, f"`{text(cache.slot.value)}` {_PROBLEM}; {remedy}", found)
    for store in _lazy_globals(project):
        yield Diagnosis(store, f"`{store.id}` {_PROBLEM}; move it where it is used, with `.to(x.device)`")
    for function in _memoised(project):
        calls = [call for call, _ in project.calls.callers(function) if runs_on_replica(project, call)]
        if any(gpu_call(it) for it in returned(function)) and Flow(project, calls).gpu_operations:
            yield Diagnosis(function, f"the cache of `{function.name}` {_PROBLEM}; pass it the device")


def _lazy_globals(project: Project) -> Iterator[ast.Name]:
    """The assignments in `forward` such as `if MASK is None: MASK = torch.ones(n).cuda()`, for a global."""
    for module in project.modules:
        for statement in module.nodes(ast.Global):
            body = function_of(statement)
            names = within(body, ast.Name) if body and runs_on_replica(project, statement) else []
            for store in (it for it in names if it.id in statement.names and not is_load(it)):
                value, reads = (
                    assigned_value(store),
                    [it for it in names if it.id == store.id and is_load(it)],
                )
                is_lazy = bool(conditions(store)) and not is_device_aware(store)
                if value and is_lazy and gpu_call(value) and Flow(project, reads).gpu_operations:
                    yield store


def _memoised(project: Project) -> Iterator[Def]:
    """The functions with an `lru_cache` whose arguments do not decide the device."""
    for decorator in project.references_to("functools.lru_cache", "functools.cache"):
        if isinstance(function := parent(call_of(decorator) or decorator), Def):
            devices = filter(None, map(torch_api.device_argument, within(function, ast.Call)))
            names = (name for device in devices for name in within(device, ast.Name))
            if not any(function_of(binding) for name in names for binding in scopes.bindings(name)):
                yield function


def _keyed_by_device(project: Project, cache: Cache) -> Fix | None:
    """The fix that adds the device to every key. None if the dict is also used in other ways."""
    keys = [key for key in map(_key, cache.uses) if key]
    others = (it for it in project.calls.mentions(last_name(cache.slot.value)) if it not in cache.uses)
    if len(keys) < len(cache.uses) or any(last_name(parent(it)) != "clear" for it in others):
        return None
    # If one variable is used only as the key, change its assignment instead of each use.
    variables = {it for key in keys for it in (scopes.bindings(key) if isinstance(key, ast.Name) else [None])}
    if len(variables) == 1 and isinstance(variable := variables.pop(), ast.Name):
        value = assigned_value(variable)
        keys = [value] if value and set(scopes.uses(variable)) == set(keys) else keys
    device = _device(cache.maker, keys)
    if device is None or any(isinstance(key, ast.Slice) for key in keys):
        return None
    is_tuple = all(isinstance(key, ast.Tuple) and key.elts for key in keys)
    return fix(*(_extended(key, device, is_tuple) for key in keys))


def _key(use: ast.expr) -> ast.expr | None:
    match outer := parent(use):
        case ast.Subscript(value=table, slice=key) if table is use:
            return key
        case ast.Compare(left=key, ops=[ast.In() | ast.NotIn()]) if key is not use:
            return key
        case ast.Attribute(attr="get") if (call := call_of(outer)) and call.args:
            return call.args[0]
    return None


def _device(maker: ast.Call, places: list[ast.expr]) -> Code | None:
    """An expression for the cached tensor's device that is valid at all these places."""
    name, given = last_name(maker.func), torch_api.device_argument(maker)
    if name == "cuda" and given is None:
        # If `.cuda()` is conditional, the key is also computed on machines without CUDA.
        return None if is_device_aware(maker) else (Imported("torch"), ".cuda.current_device()")
    tensor = maker.args[0] if name == "type_as" else getattr(maker.func, "value", None)
    source = given or tensor
    is_own = given is None or (last_name(given) == "device" and not is_self(root_of(given)))
    if source is None or not is_own or within(source, ast.Call):
        return None
    if not all(scopes.means_the_same_at(source, place) for place in places):
        return None
    if not all(function_of(it) for node in within(source, ast.Name) for it in scopes.bindings(node)):
        return None
    return (text(source) if given else f"{text(source)}.device",)


def _extended(key: ast.expr, device: Code, is_tuple: bool) -> Edit:
    if is_tuple and isinstance(key, ast.Tuple):
        return replace(key, "(", *(part for item in key.elts for part in (item, ", ")), *device, ")")
    return replace(key, "(", key, ", ", *device, ")")


RULE = Rule(
    name="device-cache",
    group="replication",
    title="Key caches of tensors by device",
    finds="""A dict, a global or an `lru_cache` in which `forward` keeps a GPU tensor, such as a mask or a
        grid, under a key that does not include the device.""",
    why="""All replicas share the cache. The first one to fill it puts the tensor on its own GPU, and the
        others then get a tensor on the wrong GPU.""",
    error=DEVICE_MISMATCH,
    remedy="""The fix adds the device to each key, if only one function uses the dict. For a function with an
        `lru_cache`, pass the device as an argument.""",
    example=Example(
        """
        import torch

        RAMPS = {}

        class Ramp(torch.nn.Module):
            def forward(self, x):
                key = x.size(1)
                if key not in RAMPS:
                    RAMPS[key] = torch.arange(x.size(1), device=x.device)
                return x + RAMPS[key]
        """,
        """
        import torch

        RAMPS = {}

        class Ramp(torch.nn.Module):
            def forward(self, x):
                key = (x.size(1), x.device)
                if key not in RAMPS:
                    RAMPS[key] = torch.arange(x.size(1), device=x.device)
                return x + RAMPS[key]
        """,
    ),
    find=find,
)

"""What `parallelize` cannot serve. For most of it, the wrapper must sum the gradients itself.

grads = torch.autograd.grad(loss, model.parameters())
self.codebook.data.mul_(decay)  # in forward()
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from codemods.analysis.inference.classes import class_around, own_attribute
from codemods.analysis.inference.dataflow import sources
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.inference.values import Instance, Tensor
from codemods.analysis.pytorch.replicas import replica_functions, runs_on_replica
from codemods.analysis.pytorch.wrappers import wrapper_calls
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    argument,
    assigned_value,
    call_of,
    function_name,
    is_constant,
    is_load,
    is_written,
    keyword,
    last_name,
    parent,
    root_of,
    string,
    text,
    within,
)
from codemods.rules.ddp.edits.gradient_scale import nonlinear_backwards
from codemods.rules.ddp.scripts.dead_code import is_dead
from codemods.rules.ddp.scripts.entry_points import EntryPoint, entry_points
from codemods.rules.ddp.scripts.sync_batchnorm import SYNCHRONIZERS, is_replaced
from codemods.rules.ddp.scripts.wrapper_references import installed_wrappers

_HOOKS = words(
    """register_hook register_prehook register_post_accumulate_grad_hook register_multi_grad_hook
    register_backward_hook register_full_backward_hook register_full_backward_pre_hook
    register_module_backward_hook register_module_full_backward_hook register_module_full_backward_pre_hook"""
)
_CHECKPOINTS = words("torch.utils.checkpoint.checkpoint torch.utils.checkpoint.checkpoint_sequential")
_PLAIN_WRAPS = words("torch.nn.DataParallel ddp_support.parallelize ddp_support.parallelize_rebinding")
_WEIGHTS = re.compile(r"param|weight|theta|bias|vars\b|variables|state_dict", re.I)
_META_LEARNING = re.compile(r"^\s*(import|from) (higher|learn2learn|torchopt|backpack)\b", re.M)

_REBINDS = "`forward` assigns to a parameter's `.data`"


@dataclass(frozen=True)
class Special:
    """The helper that a wrap needs in place of `parallelize`, and the code that makes it so."""

    helper: str
    node: ast.AST
    reason: str


def special_wraps(project: Project) -> dict[ast.expr, Special]:
    found: dict[ast.expr, list[tuple[ast.AST, str]]] = {}
    in_module = cache(lambda module: list(reasons_in(project, module)))
    for entry in project.fact(entry_points):
        reasons = [it for module in entry.reach.modules for it in in_module(module)]
        reasons += [(node, "`forward` edits its input in place") for node in _edited_inputs(project, entry)]
        live = [it for it in reasons if it[0] in entry.reach and not is_dead(project, entry.reach, it[0])]
        for wrap in entry.wraps if live else ():
            found.setdefault(wrap, []).extend(live)
    return {wrap: _special(project, wrap, reasons) for wrap, reasons in found.items()}


def _special(project: Project, wrap: ast.expr, reasons: list[tuple[ast.AST, str]]) -> Special:
    node, reason = min(reasons, key=lambda it: it[1] == _REBINDS)
    is_plain = call_of(wrap) and project.names(wrap) & _PLAIN_WRAPS
    return Special(
        "parallelize_rebinding" if is_plain and reason == _REBINDS else "DataParallel", node, reason
    )


def reasons_in(project: Project, module: Module) -> Iterator[tuple[ast.AST, str]]:
    on_replica = partial(runs_on_replica, project)
    yield from ((call, "it has a gradient hook") for call in module.calls(*sorted(_HOOKS)))
    for call in module.calls(*SYNCHRONIZERS):
        if call.func not in project.fact(installed_wrappers):
            yield call, "it has its own synchronised BatchNorm"
    for name in ("replicate", "scatter", "parallel_apply", "gather"):
        stores = (it for it in module.attributes.get(name, ()) if not is_load(it) and not own_attribute(it))
        yield from (
            (store, f"it replaces a wrapper's `{name}`")
            for store in stores
            if not is_replaced(project, store)
        )
    for call in project.calls_in(module, words("torch.autograd.grad")):
        inputs = argument(call, 1, "inputs")
        if not (on_replica(call) or function_name(call) == "backward") and _may_be_weights(project, inputs):
            yield call, "it calls `autograd.grad` on parameters"
    if _META_LEARNING.search(module.text):
        yield module.imports[0], "a package that it uses calls `autograd.grad` on parameters"
    for call in module.calls("backward"):
        is_special = any(keyword(call, name) for name in ("create_graph", "inputs"))
        is_autograd = len(call.args) < 2 or text(call.func).endswith("autograd.backward")
        if is_special or (is_autograd and _is_in_function_class(project, call) and "super" not in text(call)):
            yield call, "it runs a backward pass of another kind"
    for call in (*project.calls_in(module, _CHECKPOINTS), *module.calls("gradient_checkpointing_enable")):
        is_plain = re.search(r"use_reentrant\W+False", text(call))
        is_synchronized = any(project.mentioning(name) for name in SYNCHRONIZERS)
        if not is_plain or is_synchronized or any(map(_sets_attributes, project.fact(replica_functions))):
            yield call, "it recomputes activations in the backward pass"
    for call in module.calls("Embedding", "EmbeddingBag", "embedding"):
        given = (argument(call, None, name) for name in ("sparse", "max_norm"))
        if any(it and not is_constant(it, False) and not is_constant(it, None) for it in given):
            yield call, "an embedding is sparse, or renormalises its weights"
    for node in filter(on_replica, _written(module)):
        if _may_be_parameter(project, node):
            yield node, _REBINDS if _is_rebound(node) else "`forward` writes to a parameter"
    for place in nonlinear_backwards(project, module):
        yield place, "a custom `backward` is not linear in its gradient"


def _is_in_function_class(project: Project, node: ast.AST) -> bool:
    cls = class_around(node)
    return function_name(node) == "backward" and cls is not None and project.classes.is_autograd_function(cls)


def _may_be_weights(project: Project, node: ast.expr | None, depth: int = 3) -> bool:
    """As opposed to the samples of a gradient penalty. After a miss, the ranks drift and stop."""
    if isinstance(node, ast.List | ast.Tuple):
        return any(_may_be_weights(project, item, depth) for item in node.elts)
    if node is None or _WEIGHTS.search(text(node)):
        return node is not None
    if any(isinstance(it, Tensor) and it.role == "parameter" for it in project.infer(node)):
        return True
    given = sources(project, node) if depth and isinstance(node, ast.Name | ast.Attribute) else []
    return any(_may_be_weights(project, it, depth - 1) for it in given)


def _sets_attributes(function: ast.AST) -> bool:
    stores = (it for it in within(function, ast.Attribute) if not is_load(it))
    return any(own_attribute(it) or it.attr == "data" for it in stores)


def _is_rebound(node: ast.expr) -> bool:
    """`x.data = y`, as opposed to a write into the storage that `x` has."""
    data = parent(node)
    is_store = isinstance(data, ast.Attribute) and data.attr == "data" and not is_load(data)
    return is_store and not isinstance(parent(data), ast.AugAssign)


def _written(module: Module) -> Iterator[ast.expr]:
    yield from (it.value for it in module.attributes.get("data", ()) if not is_load(it) or is_written(it))
    if "no_grad" in module.text or "requires_grad" in module.text:
        for call in module.calls("copy_", "mul_", "add_", "sub_", "div_", "lerp_", "clamp_", "fill_"):
            if isinstance(call.func, ast.Attribute) and last_name(call.func.value) not in ("", "data"):
                yield call.func.value


def _may_be_parameter(project: Project, node: ast.expr) -> bool:
    if any(isinstance(it, Tensor) and it.role == "parameter" for it in project.infer(node)):
        return True
    if isinstance(node, ast.Name):
        values = [assigned_value(it) for it in scopes.bindings(node)]
        return any(isinstance(it, ast.Call) and last_name(it.func) == "getattr" for it in values)
    return last_name(node) in ("weight", "bias") and last_name(root_of(node)) != ""


def _edited_inputs(project: Project, entry: EntryPoint) -> Iterator[ast.Name]:
    modules = (argument(call, 0, "module") for wrap in entry.wraps for call in wrapper_calls(project, wrap))
    values = (value for module in modules if module for value in project.infer(module))
    for cls in dict.fromkeys(value.cls for value in values if isinstance(value, Instance)):
        for forward in project.classes.methods(cls, "forward"):
            uses = (use for parameter in scopes.parameters(forward)[1:] for use in scopes.uses(parameter))
            yield from (
                it for it in uses if is_written(it) and string(getattr(parent(it), "slice", None)) is None
            )

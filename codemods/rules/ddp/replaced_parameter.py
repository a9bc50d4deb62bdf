"""A layer or a parameter that is assigned to a model after DistributedDataParallel has wrapped it."""

import ast
from collections.abc import Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Instance, Made, Tensor
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    argument,
    assigned_value,
    conditions,
    function_name,
    function_of,
    inside,
    is_constant,
    last_name,
    location,
    module_of,
    parent,
    root_of,
    start,
    text,
    within,
)
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.ddp.handwritten import wrappers


def find(project: Project) -> Iterator[Diagnosis]:
    wraps = project.fact(wrappers.ddp_wraps)
    for wrap in wraps:
        for model in [*wrappers.uses(project, [wrap]), *_later_reads(project, wrap)]:
            target = _assigned_member(model)
            if target and _has_parameters(project, target) and not _is_wrapped_later(target, wrap, wraps):
                yield Diagnosis(
                    target,
                    f"`{text(target)}` gets new parameters after the wrap at {location(wrap)}, so their "
                    "gradients are not averaged and the ranks drift apart; assign it before the wrap, "
                    "or wrap again",
                )


def _later_reads(project: Project, wrap: ast.Call) -> list[ast.expr]:
    """The reads of the bare model that follow the wrap in its function."""
    bare = root_of(argument(wrap, 0, "module") or wrap)
    if not isinstance(bare, ast.Name) or not any(map(project.classes.is_layer, project.infer(bare))):
        return []
    reads = (
        read for it in scopes.bindings(bare) if isinstance(it, ast.Name | ast.arg) for read in scopes.uses(it)
    )
    return [
        read
        for read in reads
        if function_of(read) is function_of(wrap)
        and start(read) > start(wrap)
        and not _is_other_branch(read, wrap)
    ]


def _is_other_branch(node: ast.AST, wrap: ast.Call) -> bool:
    return any((test, not holds) in conditions(wrap) for test, holds in conditions(node))


def _assigned_member(model: ast.expr) -> ast.expr | None:
    """`model.module.head`, where that is assigned to."""
    node = model
    while isinstance(outer := parent(node), ast.Attribute | ast.Subscript) and outer.value is node:
        node = outer
    is_store = node is not model and isinstance(getattr(node, "ctx", None), ast.Store)
    return node if is_store and last_name(node) not in ("data", "grad") else None


def _has_parameters(project: Project, target: ast.expr) -> bool:
    """Whether a target is given a layer or a parameter that is made for it."""
    value = assigned_value(target)
    for made in project.infer(value) if value else ():
        if isinstance(made, Tensor) and made.maker:
            if inside(made.maker, parent(target)) and not is_constant(
                argument(made.maker, 1, "requires_grad"), False
            ):
                return True
        elif isinstance(made, Made) and torch_api.is_layer(made.name) and made.name not in torch_api.WRAPPERS:
            if any(
                torch_api.has_weights(it)
                for call in within(made.call, ast.Call)
                for it in project.names(call.func)
                if torch_api.is_layer(it)
            ):
                return True
        elif isinstance(made, Instance) and made.call and project.classes.is_module(made.cls):
            return True
    return False


def _is_wrapped_later(target: ast.expr, wrap: ast.Call, wraps: list[ast.Call]) -> bool:
    """Whether the model is wrapped again after an assignment, or the assignment may come first."""
    return any(
        function_of(it) is function_of(target)
        and module_of(it) is module_of(target)
        and start(it) > start(target)
        for it in wraps
    ) or (function_name(target) == "__init__" and function_of(target) is not function_of(wrap))


RULE = Rule(
    name="replaced-parameter",
    group="ddp",
    title="Give a model its parameters before the DDP wrap",
    finds="""A new layer or `nn.Parameter` that is assigned to a model after `DistributedDataParallel` has
        wrapped it, such as a new head, unless the model is wrapped again.""",
    why="""The wrapper registers its parameters when it is made. It neither broadcasts a later one nor
        averages its gradient, so each rank trains a copy of its own. It may also wait for the parameter
        that is gone.""",
    error="RuntimeError: Expected to have finished reduction in the prior iteration",
    remedy="There is no automatic fix. Assign the layer before the wrap, or make a new wrapper after it.",
    example=Example(
        """
        from torch import nn
        from torch.nn.parallel import DistributedDataParallel

        def for_fine_tuning(net):
            model = DistributedDataParallel(net)
            model.module.head = nn.Linear(512, 10)
            return model
        """
    ),
    find=find,
)

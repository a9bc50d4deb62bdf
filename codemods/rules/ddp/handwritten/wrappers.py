"""The DistributedDataParallel wrappers that a project makes itself, and where they are used.

model = DistributedDataParallel(net)
loss = model(batch)
"""

import ast
from functools import partial

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.dataflow import follow, next_reads
from codemods.analysis.inference.project import Project
from codemods.analysis.source.syntax import call_of, parent


def ddp_wraps(project: Project) -> list[ast.Call]:
    return list(project.calls_to(torch_api.DISTRIBUTED))


def uses(project: Project, first: list[ast.expr]) -> list[ast.expr]:
    """Every expression that can hold the same model as one of these."""
    return follow(first, partial(_onward, project))


def calls(project: Project) -> list[ast.Call]:
    """The calls of a wrapper."""
    return list(filter(None, map(call_of, uses(project, list(project.fact(ddp_wraps))))))


def _onward(project: Project, node: ast.expr) -> list[ast.expr]:
    outer = parent(node)
    is_converted = isinstance(outer, ast.Attribute) and outer.attr in torch_api.MODULE_CONVERSIONS
    return [*next_reads(project, node), *filter(None, [call_of(outer) if is_converted else None])]

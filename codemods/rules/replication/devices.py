"""What the rules about devices share: how to name the replica's GPU at some place in `forward`."""

import ast

from codemods.analysis.classes import method_around, self_name
from codemods.analysis.flow import Flow
from codemods.analysis.placed import anchor
from codemods.analysis.project import Project
from codemods.editing.edits import Code, Support


def device_beside(project: Project, flow: Flow, place: ast.expr) -> Code | None:
    """`x.device`, for a tensor `x` that the value is combined with."""
    name = anchor(project, flow.operands, place)
    return (f"{name.id}.device",) if name else None


def device_of_module(project: Project, place: ast.expr, otherwise: Code = ()) -> Code | None:
    """The replica's device, and `otherwise` on a module that is no replica."""
    instance = self_name(method_around(place))
    if instance is None or not project.classes.module_around(place):
        return None
    return (Support("device_of"), f"({instance}", *((", ", *otherwise) if otherwise else ()), ")")

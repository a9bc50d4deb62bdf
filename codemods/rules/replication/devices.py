"""What the rules about devices share: how to name the replica's GPU at some place in `forward`."""

import ast

from codemods.analysis.classes import class_of, method_around, self_name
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
    method = method_around(place)
    cls, instance = class_of(method), self_name(method)
    if cls is None or instance is None or cls not in project.classes.modules:
        return None
    return (Support("device_of"), f"({instance}", *((", ", *otherwise) if otherwise else ()), ")")

"""The Change and the Obstacle that a conversion is made of, and the common forms of a change."""

import ast
from dataclasses import dataclass

from codemods.analysis.inference.project import Project, is_earlier_support
from codemods.analysis.source.imports import SUPPORT_MODULE
from codemods.analysis.source.syntax import call_taking, module_of
from codemods.editing.edits import AddArgument, Code, Edit, Support, replace


@dataclass(frozen=True)
class Change:
    """Edits that an entry point needs if it can run `node`. Without torchrun they have no effect."""

    node: ast.AST
    fault: str
    """What would go wrong under torchrun without them."""
    edits: tuple[Edit, ...]


@dataclass(frozen=True)
class Obstacle:
    """Code that keeps an entry point from being converted."""

    node: ast.AST
    reason: str
    remedy: str


def renamed(node: ast.expr, helper: str, fault: str) -> Change:
    """`torch.save` becomes `ddp.helper`."""
    return Change(node, fault, (replace(node, Support(helper)),))


def passed_through(node: ast.expr, helper: str, fault: str) -> Change:
    """`value` becomes `ddp.helper(value)`."""
    return Change(node, fault, (replace(node, Support(helper), "(", node, ")"),))


def deferred(call: ast.Call, helper: str, fault: str) -> Change:
    """`f(x)` becomes `ddp.helper(lambda: f(x))`."""
    return Change(call, fault, (replace(call, Support(helper), "(lambda: ", call, ")"),))


def routed(call: ast.Call, helper: str, fault: str) -> Change:
    """`f(x)` becomes `ddp.helper(f, x)`."""
    function = call.func
    if not isinstance(function, ast.Attribute | ast.Name):
        return deferred(call, helper, fault)
    moved: Code = (function.id,) if isinstance(function, ast.Name) else (function.value, f".{function.attr}")
    return Change(call, fault, (replace(function, Support(helper)), AddArgument(call, moved, 0)))


def is_support_call(project: Project, node: ast.AST | None) -> bool:
    if not isinstance(node, ast.Call) or SUPPORT_MODULE not in module_of(node).text:
        return False
    names = project.names(node.func)
    return any(name.rpartition(".")[0] == SUPPORT_MODULE for name in names)


def is_handled(project: Project, node: ast.AST) -> bool:
    """Whether a value is returned by a support helper, or passed to one."""
    return is_support_call(project, node) or is_support_call(project, call_taking(node))


def has_earlier_support(project: Project) -> bool:
    """Whether a release before 0.4 converted the project. Its ranks hide the other GPUs."""
    return any(map(is_earlier_support, project.support_files))

"""The unit of a conversion, and the few shapes that its edits take."""

import ast
from dataclasses import dataclass
from functools import cache

from codemods.analysis.imports import SUPPORT_MODULE
from codemods.analysis.project import Project
from codemods.analysis.source import Module
from codemods.analysis.syntax import call_taking, last_name, module_of
from codemods.editing.edits import AddArgument, Code, Edit, Support, replace


@dataclass(frozen=True)
class Change:
    """Edits that an entry point needs if it can run `node`. Without torchrun they change nothing."""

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
    """Whether a value comes from the support file, or is handed to it."""
    return is_support_call(project, node) or is_support_call(project, call_taking(node))


def calls_by_name(module: Module) -> dict[str, list[ast.Call]]:
    """A file's calls by the last name of what they call, as it was before any `import ... as`."""
    if "calls by name" not in module.memo:
        originals = {alias.asname: alias.name for alias in module.nodes(ast.alias) if alias.asname}
        found: dict[str, list[ast.Call]] = {}
        for call in module.nodes(ast.Call):
            name = last_name(call.func)
            found.setdefault(originals.get(name, name) if type(call.func) is ast.Name else name, []).append(
                call
            )
        module.memo["calls by name"] = found
    calls: dict[str, list[ast.Call]] = module.memo["calls by name"]
    return calls


def calls_named(module: Module, *names: str) -> list[ast.Call]:
    calls = calls_by_name(module)
    return [call for name in names if name in calls for call in calls[name]]


@cache
def _last_names(names: frozenset[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def calls_of(project: Project, module: Module, names: frozenset[str]) -> list[ast.Call]:
    """A file's calls to these external functions."""
    return [call for call in calls_named(module, *_last_names(names)) if project.names(call.func) & names]

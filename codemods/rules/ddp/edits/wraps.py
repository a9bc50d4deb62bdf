"""Replaces DataParallel and its relatives with their counterparts in the support file."""

import ast
from collections.abc import Iterator, Mapping

from codemods.analysis.inference.project import Project
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.imports import SUPPORT_MODULE
from codemods.analysis.source.syntax import (
    Def,
    ancestors,
    call_of,
    call_taking,
    function_of,
    is_load,
    keyword,
    last_name,
    module_of,
    parent,
)
from codemods.editing.edits import AddArgument, Edit, Support, replace
from codemods.rules.ddp.edits.changes import Change, is_handled, passed_through, renamed, routed
from codemods.rules.ddp.edits.fallback import Special
from codemods.rules.ddp.scripts.sync_batchnorm import SYNCHRONIZERS, is_replaced
from codemods.rules.ddp.scripts.wrapper_references import (
    FUNCTIONAL_FORMS,
    class_references,
    function_references,
    installed_wrappers,
    is_adaptable,
    makes_wrapper,
)

_FAULT = "this would use one GPU on each rank, and compute the whole batch there"
_ON_STOCK_DDP = ("parallelize", "parallelize_rebinding")
_CALLBACK = "__data_parallel_replicate__"


def _is_original(project: Project, node: ast.expr) -> bool:
    return not any(name.startswith(SUPPORT_MODULE) for name in project.names(node))


def wrap_changes(project: Project, special: Mapping[ast.expr, Special]) -> list[Change]:
    replaced = {node: name for name in FUNCTIONAL_FORMS for node in function_references(project, name)}
    found: list[Change] = []
    for node in class_references(project):
        if node in special:
            replaced[node] = special[node].helper
        elif makes_wrapper(node):
            replaced[node] = "parallelize" if call_of(node) else "DataParallel"
        else:
            found += _exact_type_tests(project, node)
    replaced = {node: helper for node, helper in replaced.items() if _is_original(project, node)}
    found += [renamed(node, helper, _FAULT) for node, helper in replaced.items()]
    for node, need in special.items():
        fault, call = f"this wrapper cannot serve the program, since {need.reason}", call_of(node)
        call = call_taking(node) if not call and last_name(node) in SYNCHRONIZERS else call
        takes_wrap = last_name(node) in ("data_parallel", SYNCHRONIZERS[0])
        if last_name(node) in _ON_STOCK_DDP and last_name(node) != need.helper:
            found.append(renamed(node, need.helper, fault))
        elif call and takes_wrap and not keyword(call, "wrap"):
            found.append(Change(call, fault, (AddArgument(call, ("wrap=", Support("DataParallel"))),)))
    fault = "torch.compile would leave the wrapped model uncompiled"
    found += [renamed(node, "compile_model", fault) for node in project.references_to("torch.compile")]
    calls = (call_of(node) for node in project.fact(installed_wrappers) if last_name(node) in SYNCHRONIZERS)
    found += [routed(call, "synchronized", _FAULT) for call in calls if call]
    calls = (call_of(node) for node in project.fact(installed_wrappers) if is_adaptable(project, node))
    found += [routed(call, "over_ranks", _FAULT) for call in calls if call]
    for access in project.attributes(_CALLBACK):
        if call_of(access) and isinstance(function := function_of(access), Def):
            fault = "synchronised BatchNorm would wait for threads that are now other ranks"
            callers = (call for call in project.calls.calls_of(function) if not is_replaced(project, call))
            found += [routed(call, "link_replicas", fault) for call in callers]
    return found


def _exact_type_tests(project: Project, node: ast.expr) -> Iterator[Change]:
    test = next(outer for outer in ancestors(node) if not isinstance(outer, ast.Tuple | ast.List | ast.Set))
    for side in [test.left, *test.comparators] if isinstance(test, ast.Compare) else []:
        is_type = last_name(side) == "__class__" or last_name(getattr(side, "func", side)) == "type"
        if is_type and not is_handled(project, side):
            yield passed_through(side, "plain_type", "this test would not recognise the wrapper")


def unused_imports(project: Project, changes: list[Change]) -> list[Edit]:
    """Drops `from torch.nn import DataParallel` and its like along with their last use."""
    helpers = (*_ON_STOCK_DDP, "DataParallel", "DataLoader", *FUNCTIONAL_FORMS)
    replaced = [
        change.node
        for change in changes
        if isinstance(change.node, ast.Name)
        and any(change == renamed(change.node, helper, change.fault) for helper in helpers)
    ]
    return list(dict.fromkeys(_import_edits(project, replaced)))


def _import_edits(project: Project, replaced: list[ast.Name]) -> Iterator[Edit]:
    for node in replaced:
        module = module_of(node)
        if any(other not in replaced and is_load(other) for other in module.names[node.id]):
            continue
        borrowers = (m for m in project.mentioning(node.id) if m is not module and _borrows(m, node.id))
        if any(module.path in project.imported_by(other) or other.star_imports for other in borrowers):
            continue
        for alias in scopes.bindings(node):
            statement = parent(alias)
            if not isinstance(statement, ast.ImportFrom) or not (statement.module or "").startswith("torch"):
                continue
            shares_line = any(_other_replaced(other, alias, replaced) for other in statement.names)
            if statement.lineno == statement.end_lineno and not shares_line:
                kept = ", ".join(ast.unparse(other) for other in statement.names if other is not alias)
                code = [f"from {statement.module} import {kept}"] if kept else []
                yield replace(statement, *code)


def _other_replaced(other: ast.alias, alias: ast.AST, replaced: list[ast.Name]) -> bool:
    return other is not alias and any(other in scopes.bindings(node) for node in replaced)


def _borrows(module: Module, name: str) -> bool:
    origins = (
        node.module or "" for node in module.nodes(ast.ImportFrom) if name in (a.name for a in node.names)
    )
    return not any(origin.startswith("torch") for origin in origins)

"""Where a model is split between GPUs, and the edits that split it between ranks."""

import ast
import re
from collections.abc import Collection, Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import DATA_PARALLEL
from codemods.analysis.inference.values import ANYTHING, External
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.imports import SUPPORT_MODULE
from codemods.analysis.source.syntax import (
    Def,
    ancestors,
    argument,
    call_of,
    call_taking,
    function_of,
    is_load,
    keyword,
    last_name,
    module_of,
    parent,
    start,
    string,
)
from codemods.editing.edits import AddArgument, Edit, Support, replace
from codemods.rules.ddp.edits.changes import Change, is_handled, passed_through, renamed, routed
from codemods.rules.ddp.edits.sync_batchnorm import SYNCHRONIZERS, is_replaced, unedited_synchronizers

_FAULT = "this would use one GPU on each rank, and compute the whole batch there"
_FUNCTIONS = ("data_parallel", "replicate", "parallel_apply")
_ADAPTABLE = re.compile(
    r"torch_geometric\.nn\.(data_parallel\.)?DataParallel|mmcv\.parallel\.(data_parallel\.)?MMDataParallel"
)
_CALLBACK = "__data_parallel_replicate__"


def _function_uses(project: Project, name: str) -> Iterator[ast.expr]:
    paths = (f"torch.nn.parallel.{name}", f"torch.nn.parallel.{name}.{name}", f"{SUPPORT_MODULE}.{name}")
    return (node for node in project.references_to(*paths) if not isinstance(parent(node), ast.Attribute))


def _class_uses(project: Project) -> Iterator[ast.expr]:
    uses = project.references_to(DATA_PARALLEL, f"{SUPPORT_MODULE}.DataParallel")
    return (node for node in uses if not (is_replaced(project, node) or _is_wrap_option(node)))


def _is_wrap_option(node: ast.expr) -> bool:
    """The `wrap=ddp.DataParallel` that the conversion gives to `ddp.synchronized`."""
    taker = call_taking(node)
    return taker is not None and last_name(taker.func) == "synchronized" and node is not taker.args[0]


def _makes_wrapper(node: ast.expr) -> bool:
    """Whether DataParallel is named in order to call it or derive from it, and not to test for it."""
    outer = parent(node)
    if isinstance(outer, ast.Attribute):
        return outer.attr in ("__init__", "forward", "scatter", "gather", "replicate", "parallel_apply")
    if taker := call_taking(node):
        return last_name(taker.func) in ("map", "partial")
    if isinstance(outer, ast.Assign | ast.IfExp | ast.Return):
        return True
    if isinstance(outer, ast.arguments):
        return True
    return bool(call_of(node)) or isinstance(outer, ast.ClassDef)


def installed_wrappers(project: Project) -> list[ast.expr]:
    """The uses of wrappers from packages other than torch, and of those for synchronised BatchNorm."""
    found: list[ast.expr] = []
    for module in project.modules:
        if "DataParallel" not in module.text and SYNCHRONIZERS[1] not in module.text:
            continue
        for name in sorted({*module.names, *module.attributes}):
            if name in SYNCHRONIZERS or re.fullmatch(r"(?!.*(Distributed|Sharded)).*DataParallel.*", name):
                uses: list[ast.expr] = [*module.names.get(name, ()), *module.attributes.get(name, ())]
                called = (node for node in uses if call_of(node) or is_handled(project, node))
                found += [node for node in called if _is_installed(project, node)]
    return found


def is_foreign(project: Project, wrap: ast.expr) -> bool:
    """Whether a wrapper is from another package, with no counterpart in the support file."""
    is_known = last_name(wrap) in SYNCHRONIZERS or _is_adaptable(project, wrap)
    return not is_known and wrap in project.fact(installed_wrappers)


def _is_adaptable(project: Project, wrap: ast.expr) -> bool:
    """Whether a wrapper is known to differ from torch's only in how it divides its inputs."""
    return any(map(_ADAPTABLE.fullmatch, project.names(wrap))) and not is_mmcv_on_one_gpu(project, wrap)


def is_mmcv_on_one_gpu(project: Project, wrap: ast.expr) -> bool:
    """mmcv's runners take a wrapper for one GPU only, and their hooks act on the ranks by themselves."""
    if last_name(wrap) != "MMDataParallel":
        return False
    devices = argument(call, 1, "device_ids") if (call := call_of(wrap)) else None
    is_one = isinstance(devices, ast.List) and len(devices.elts) == 1
    return is_one or any(
        re.search(r"BasedRunner|build_runner|mmcv\.runner import.*\bRunner", it.text)
        for it in project.modules
    )


def _is_installed(project: Project, node: ast.expr) -> bool:
    values = project.infer(node)
    if values == ANYTHING:  # from a folder that users are told to copy in
        return last_name(node) in SYNCHRONIZERS
    if values and all(getattr(it, "node", None) in project.fact(unedited_synchronizers) for it in values):
        return True
    ours = ("torch.", SUPPORT_MODULE)
    return all(isinstance(value, External) and not value.name.startswith(ours) for value in values)


def wraps_anywhere(project: Project) -> list[ast.expr]:
    """What names a wrapper or its functional form in order to use it, converted or not."""
    found = [node for node in _class_uses(project) if _makes_wrapper(node)]
    found += project.references_to(f"{SUPPORT_MODULE}.parallelize")
    found += [node for name in _FUNCTIONS[:2] for node in _function_uses(project, name)]
    found += project.fact(installed_wrappers)
    return sorted(found, key=lambda node: (module_of(node).path, start(node)))


def wraps(project: Project) -> list[ast.expr]:
    """Those outside notebooks."""
    return [node for node in project.fact(wraps_anywhere) if module_of(node).path.endswith(".py")]


def unclear_wraps(project: Project) -> list[ast.expr]:
    """Where DataParallel is handed on or looked up, so that it may be called somewhere else."""
    found = [node for node in _class_uses(project) if not _makes_wrapper(node) and _is_handed_on(node)]
    for module in (module for module in project.modules if "DataParallel" in module.text):
        lookups = (call for call in module.calls("getattr") if string(argument(call, 1)) == "DataParallel")
        unknown = (call.func for call in module.calls("DataParallel") if project.infer(call.func) == ANYTHING)
        found += [*lookups, *unknown]
    return found


def _is_handed_on(node: ast.expr) -> bool:
    taker = call_taking(node)
    if taker and last_name(taker.func) == "data_parallel":  # the conversion's own `wrap=`
        return False
    is_test = taker is not None and re.search(
        "instance|subclass|^is_?[A-Z_]|cast$", last_name(taker.func), re.I
    )
    return (taker is not None and not is_test) or node in getattr(parent(node), "values", ())


def wrapper_calls(project: Project, wrap: ast.expr) -> list[ast.Call]:
    """The calls that make a wrapper, directly or through a subclass."""
    owner = parent(wrap)
    found = [call for call in [call_of(wrap)] if call]
    if isinstance(owner, ast.ClassDef):
        names = [cls.name for cls in (owner, *project.classes.descendants(owner))]
        mentions = [n for name in names for m in project.mentioning(name) for n in m.names.get(name, ())]
        found += filter(None, map(call_of, [*mentions, *project.attributes(*names)]))
    return found


def _is_original(project: Project, node: ast.expr) -> bool:
    return not any(name.startswith(SUPPORT_MODULE) for name in project.names(node))


def wrap_changes(project: Project, need_fallback: Collection[ast.expr]) -> list[Change]:
    replaced = {node: name for name in _FUNCTIONS for node in _function_uses(project, name)}
    found: list[Change] = []
    for node in _class_uses(project):
        if _makes_wrapper(node):
            replaced[node] = "parallelize" if call_of(node) and node not in need_fallback else "DataParallel"
        else:
            found += _exact_type_tests(project, node)
    replaced = {node: helper for node, helper in replaced.items() if _is_original(project, node)}
    found += [renamed(node, helper, _FAULT) for node, helper in replaced.items()]
    for node in need_fallback:
        fault, call = "DistributedDataParallel cannot serve this program", call_of(node)
        call = call_taking(node) if not call and last_name(node) in SYNCHRONIZERS else call
        takes_wrap = last_name(node) in ("data_parallel", SYNCHRONIZERS[0])
        if last_name(node) == "parallelize":
            found.append(renamed(node, "DataParallel", fault))
        elif call and takes_wrap and not keyword(call, "wrap"):
            found.append(Change(call, fault, (AddArgument(call, ("wrap=", Support("DataParallel"))),)))
    fault = "torch.compile would leave the wrapped model uncompiled"
    found += [renamed(node, "compile_model", fault) for node in project.references_to("torch.compile")]
    calls = (call_of(node) for node in project.fact(installed_wrappers) if last_name(node) in SYNCHRONIZERS)
    found += [routed(call, "synchronized", _FAULT) for call in calls if call]
    calls = (call_of(node) for node in project.fact(installed_wrappers) if _is_adaptable(project, node))
    found += [routed(call, "over_ranks", _FAULT) for call in calls if call]
    for access in project.attributes(_CALLBACK):
        if call_of(access) and isinstance(function := function_of(access), Def):
            fault = "synchronised BatchNorm would wait for threads that are now other ranks"
            callers = (call for call, _ in project.calls.callers(function) if not is_replaced(project, call))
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
    helpers = ("parallelize", "DataParallel", "DataLoader", *_FUNCTIONS)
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
        if any(module.path in project.imported_by(other) or _imports_all(other) for other in borrowers):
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


def _imports_all(module: Module) -> bool:
    return any(alias.name == "*" for alias in module.nodes(ast.alias))


def _borrows(module: Module, name: str) -> bool:
    origins = (
        node.module or "" for node in module.nodes(ast.ImportFrom) if name in (a.name for a in node.names)
    )
    return not any(origin.startswith("torch") for origin in origins)

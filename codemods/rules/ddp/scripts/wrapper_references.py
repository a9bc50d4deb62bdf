"""The names in the code that the conversion must replace: DataParallel, and its relatives.

net = nn.DataParallel(net)    # `nn.DataParallel` is the reference; `pytorch.wrappers.wraps` has the call
class Wrapper(nn.DataParallel): ...
"""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import DATA_PARALLEL
from codemods.analysis.inference.values import ANYTHING, External
from codemods.analysis.source.imports import SUPPORT_MODULE
from codemods.analysis.source.syntax import (
    argument,
    call_of,
    call_taking,
    last_name,
    module_of,
    parent,
    start,
    string,
)
from codemods.rules.ddp.edits.changes import is_handled
from codemods.rules.ddp.scripts.sync_batchnorm import SYNCHRONIZERS, is_replaced, unedited_synchronizers

FUNCTIONAL_FORMS = ("data_parallel", "replicate", "parallel_apply")
_ADAPTABLE = re.compile(
    r"torch_geometric\.nn\.(data_parallel\.)?DataParallel|mmcv\.parallel\.(data_parallel\.)?MMDataParallel"
)


def function_references(project: Project, name: str) -> Iterator[ast.expr]:
    paths = (f"torch.nn.parallel.{name}", f"torch.nn.parallel.{name}.{name}", f"{SUPPORT_MODULE}.{name}")
    return (node for node in project.references_to(*paths) if not isinstance(parent(node), ast.Attribute))


def class_references(project: Project) -> Iterator[ast.expr]:
    uses = project.references_to(DATA_PARALLEL, f"{SUPPORT_MODULE}.DataParallel")
    return (node for node in uses if not (is_replaced(project, node) or _is_wrap_option(node)))


def _is_wrap_option(node: ast.expr) -> bool:
    """The `wrap=ddp.DataParallel` that the conversion gives to `ddp.data_parallel` or `ddp.synchronized`."""
    taker = call_taking(node)
    takes_it = taker is not None and last_name(taker.func) in ("data_parallel", "synchronized")
    return takes_it and getattr(parent(node), "arg", None) == "wrap"


def makes_wrapper(node: ast.expr) -> bool:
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
    is_known = last_name(wrap) in SYNCHRONIZERS or is_adaptable(project, wrap)
    return not is_known and wrap in project.fact(installed_wrappers)


def is_adaptable(project: Project, wrap: ast.expr) -> bool:
    """Whether a wrapper is known to differ from torch's only in how it divides its inputs."""
    return any(map(_ADAPTABLE.fullmatch, project.names(wrap))) and not is_mmcv_on_one_gpu(project, wrap)


def is_mmcv_on_one_gpu(project: Project, wrap: ast.expr) -> bool:
    """Whether this is an MMDataParallel for one GPU, as mmcv's runners need it to be."""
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
    if values == ANYTHING:  # such as sync_batchnorm, which users copy in themselves
        return last_name(node) in SYNCHRONIZERS
    if values and all(getattr(it, "node", None) in project.fact(unedited_synchronizers) for it in values):
        return True
    ours = ("torch.", SUPPORT_MODULE)
    return all(isinstance(value, External) and not value.name.startswith(ours) for value in values)


def wrapper_references(project: Project) -> list[ast.expr]:
    """Each name of a wrapper or its functional form that is used to wrap, converted or not."""
    found = [node for node in class_references(project) if makes_wrapper(node)]
    found += project.references_to(f"{SUPPORT_MODULE}.parallelize", f"{SUPPORT_MODULE}.parallelize_rebinding")
    found += [node for name in FUNCTIONAL_FORMS[:2] for node in function_references(project, name)]
    found += project.fact(installed_wrappers)
    return sorted(found, key=lambda node: (module_of(node).path, start(node)))


def convertible_references(project: Project) -> list[ast.expr]:
    """The `wrapper_references` outside notebooks, which torchrun cannot start."""
    return [node for node in project.fact(wrapper_references) if module_of(node).path.endswith(".py")]


def unclear_references(project: Project) -> list[ast.expr]:
    """Where DataParallel is handed on or looked up, so that it may be called somewhere else."""
    found = [node for node in class_references(project) if not makes_wrapper(node) and _is_handed_on(node)]
    for module in (module for module in project.modules if "DataParallel" in module.text):
        lookups = (call for call in module.calls("getattr") if string(argument(call, 1)) == "DataParallel")
        unknown = (call.func for call in module.calls("DataParallel") if project.infer(call.func) == ANYTHING)
        found += [*lookups, *unknown]
    return found


def _is_handed_on(node: ast.expr) -> bool:
    taker = call_taking(node)
    is_test = taker is not None and re.search(
        "instance|subclass|^is_?[A-Z_]|cast$", last_name(taker.func), re.I
    )
    return (taker is not None and not is_test) or node in getattr(parent(node), "values", ())

import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import argument, function_of, is_spread, module_of, start
from codemods.editing.edits import AddArgument, Fix, fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.legacy.checkpoints.loads import read_by
from codemods.rules.legacy.checkpoints.safe_globals import allow_at_top, allow_before, allowed_types
from codemods.rules.legacy.checkpoints.saves import NUMPY, Save, SavedType, saves, type_name
from codemods.rules.legacy.libraries import releases

_RELEASE = "torch 2.6"
_LOADS = ("torch.load", "ddp_support.load")
_ALLOWS = ("torch.serialization.add_safe_globals", "torch.serialization.safe_globals")


def find(project: Project) -> Iterator[Diagnosis]:
    loads = list(filter(_takes_the_default, project.calls_to(*_LOADS)))
    if not (loads and releases.is_reached(project, _RELEASE) and (written := saves(project))):
        return
    failing: dict[Module, dict[ast.Call, list[Save]]] = {}
    for load in loads:
        if (read := read_by(project, load, written)) and not _is_allowed(project, load, read, written):
            failing.setdefault(module_of(load), {})[load] = read
    unsafe_reason = releases.unsafe_reason(project, _RELEASE)
    for in_one_file in failing.values():
        fixes = _allowing_fixes(project, in_one_file, safe=not unsafe_reason)
        for load, read in in_one_file.items():
            if load in fixes:
                yield Diagnosis(
                    load, f"{_fault(read)}; the fix allows these types{unsafe_reason}", fixes[load]
                )
            else:
                yield Diagnosis(
                    load,
                    f"{_fault(read)}; the fix passes `weights_only=False`, which runs code from the file, so "
                    "use it on your own files only",
                    fix(AddArgument(load, ("weights_only=False",)), safe=False),
                )


def _takes_the_default(load: ast.Call) -> bool:
    return not (is_spread(load) or argument(load, None, "weights_only") or argument(load, 2, "pickle_module"))


def _types(read: list[Save]) -> set[SavedType]:
    return {kind for save in read for kind in save.types}


def _is_allowed(project: Project, load: ast.Call, read: list[Save], written: list[Save]) -> bool:
    """Whether the project already allows what a load needs. A list with unknown types is assumed to do so."""
    allowed: set[SavedType] = set()
    for call in project.calls_to(*_ALLOWS):
        if _may_run_before(project, call, load):
            types = allowed_types(project, call)
            if types is None or not types <= _types(written):
                return True
            allowed |= types
    return _types(read) <= allowed and not any(save.others for save in read)


def _may_run_before(project: Project, allowing: ast.Call, load: ast.Call) -> bool:
    """A call in a function that has a load of its own is assumed to serve only that one."""
    source, module, function = module_of(allowing), module_of(load), function_of(allowing)
    if source is module and function in (None, function_of(load)):
        return True
    if any(function_of(it) is function for it in project.calls_in(source, frozenset(_LOADS))):
        return False
    return (
        source is module
        or source.path in project.imported_by(module)
        or module.path in project.imported_by(source)
    )


def _allowing_fixes(project: Project, loads: dict[ast.Call, list[Save]], safe: bool) -> dict[ast.Call, Fix]:
    """For the loads of one file that a list of types can fix: one call at the top, or else one at each."""
    needs = {load: _types(read) for load, read in loads.items() if not any(save.others for save in read)}
    fixes = {
        load: fix(*edits, safe=safe)
        for load, types in needs.items()
        if (edits := allow_before(project, load, types))
    }
    types = {kind for load in fixes for kind in needs[load]}
    if fixes and (edits := allow_at_top(project, min(fixes, key=start), types)):
        return dict.fromkeys(fixes, fix(*edits, safe=safe))
    return fixes


def _fault(read: list[Save]) -> str:
    others = sorted({it for save in read for it in save.others})
    types = ["NumPy values" if it == NUMPY else f"`{it}`" for it in sorted(map(type_name, _types(read)))]
    place = f"{module_of(read[0].call).path}:{read[0].call.lineno}"
    return f"{place} saves {', '.join(others or types)}, which `torch.load` rejects since {_RELEASE}"


RULE = Rule(
    name="weights-only",
    group="legacy",
    title="Let torch.load read the project's own checkpoints",
    finds="""A `torch.load` or `ddp.load` without `weights_only` that reads what the project saves, where that
        holds more than tensors and plain values: its arguments, NumPy values, objects or a whole model. A
        load is matched with a save by the keys that it reads, or by the file's name.""",
    why="""Since torch 2.6, `torch.load` builds only the types that it was told to allow. A run can then write
        a checkpoint that it cannot resume from.""",
    error="_pickle.UnpicklingError: Weights only load failed.",
    remedy="""The fix allows just the saved types, with one call of `torch.serialization.add_safe_globals`
        below the file's imports. For NumPy, `ddp.numpy_types` lists them. The call goes directly before the
        load if a class cannot be imported at the top.

        For a whole model, a function, a subclass of `dict` or a class that cannot be imported at all, the fix
        passes `weights_only=False`. That runs code from the file, so it is unsafe; saving a `state_dict()`
        avoids it.""",
    example=Example(
        """
        import argparse
        import torch

        def save(model, path):
            torch.save({"model": model.state_dict(), "args": argparse.Namespace(lr=0.1)}, path)

        def resume(model, path):
            checkpoint = torch.load(path)
            model.load_state_dict(checkpoint["model"])
        """,
        """
        import argparse
        import torch

        torch.serialization.add_safe_globals([argparse.Namespace])

        def save(model, path):
            torch.save({"model": model.state_dict(), "args": argparse.Namespace(lr=0.1)}, path)

        def resume(model, path):
            checkpoint = torch.load(path)
            model.load_state_dict(checkpoint["model"])
        """,
    ),
    find=find,
)

import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Class
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    argument,
    function_of,
    is_spread,
    module_of,
    parent,
    start,
    statement_of,
)
from codemods.editing.edits import AddArgument, Imported, Insert, Part, Support, fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.legacy.checkpoints.loads import read_by
from codemods.rules.legacy.checkpoints.saves import NUMPY, Save, saves
from codemods.rules.legacy.libraries import releases
from codemods.rules.legacy.libraries.spelling import Spelling, Unspellable

_RELEASE = "torch 2.6"
_ALLOWS = ("torch.serialization.add_safe_globals", "torch.serialization.safe_globals")


def find(project: Project) -> Iterator[Diagnosis]:
    loads = list(filter(_takes_the_default, project.calls_to("torch.load", "ddp_support.load")))
    if not (loads and releases.is_reached(project, _RELEASE) and (written := saves(project))):
        return
    allowing = list(project.calls_to(*_ALLOWS))
    for load in loads:
        if (read := read_by(project, load, written)) and not any(
            _covers(project, it, load) for it in allowing
        ):
            yield _diagnosis(project, load, read)


def _takes_the_default(load: ast.Call) -> bool:
    return not (is_spread(load) or argument(load, None, "weights_only") or argument(load, 2, "pickle_module"))


def _covers(project: Project, allowing: ast.Call, load: ast.Call) -> bool:
    """Whether a list of allowed types may be in force at a load."""
    source, module = module_of(allowing), module_of(load)
    if source is module:
        return function_of(allowing) in (None, function_of(load)) or not _has_own_load(project, allowing)
    is_near = source.path in project.imported_by(module) or module.path in project.imported_by(source)
    return is_near and not _has_own_load(project, allowing)


def _has_own_load(project: Project, allowing: ast.Call) -> bool:
    loads = project.calls_in(module_of(allowing), frozenset({"torch.load", "ddp_support.load"}))
    return any(function_of(load) is function_of(allowing) for load in loads)


def _diagnosis(project: Project, load: ast.Call, read: list[Save]) -> Diagnosis:
    types = sorted({it for save in read for it in save.types}, key=_name)
    others = sorted({it for save in read for it in save.others})
    held = ", ".join(others or ["NumPy values" if it == NUMPY else f"`{_name(it)}`" for it in types])
    place = f"{module_of(read[0].call).path}:{read[0].call.lineno}"
    fault = f"`torch.load` refuses what {place} saves since {_RELEASE}, as it holds {held}"
    if not others:
        try:
            edits, unsafe_reason = _allowing(project, load, types), releases.unsafe_reason(project, _RELEASE)
            return Diagnosis(
                load, f"{fault}; the fix allows just that{unsafe_reason}", fix(*edits, safe=not unsafe_reason)
            )
        except Unspellable:
            pass
    remedy = (
        "the fix passes `weights_only=False`, which runs code from the file, so use it on your own files only"
    )
    return Diagnosis(load, f"{fault}; {remedy}", fix(AddArgument(load, ("weights_only=False",)), safe=False))


def _name(kind: str | ast.ClassDef) -> str:
    return kind if isinstance(kind, str) else kind.name


def _allowing(project: Project, load: ast.Call, types: list[str | ast.ClassDef]) -> list[Insert]:
    statement, spelling = statement_of(load), Spelling(project, load)
    while (
        isinstance(outer := parent(statement), ast.If)
        and outer.orelse == [statement]
        and outer.col_offset == statement.col_offset
    ):
        statement = outer  # nothing can stand before an `elif`
    listed: list[Part] = []
    imports: list[str] = []
    for kind in sorted(types, key=lambda it: it == NUMPY):
        if kind == NUMPY:
            listed += [", ", "*", Support("numpy_types"), f"({spelling.name(NUMPY)})"]
        else:
            listed += [
                ", ",
                spelling.name(kind) if isinstance(kind, str) else _own_class(project, kind, load, imports),
            ]
    items = listed[2:] if types == [NUMPY] else ["[", *listed[1:], "]"]
    allow = Insert(statement, (Imported("torch"), ".serialization.add_safe_globals(", *items, ")"))
    return [*spelling.imports, *(Insert(statement, (line,)) for line in imports), allow]


def _own_class(project: Project, cls: ast.ClassDef, load: ast.Call, imports: list[str]) -> str:
    """The name of one of the project's classes. Its import goes beside the load, where it makes no cycle."""
    module = module_of(load)
    owners = scopes.bindings_by_scope(module, cls.name)
    bindings = owners.get(module.tree, [])
    is_ready = all(function_of(load) or start(it) < start(load) for it in bindings)
    if len(owners) == 1 and bindings and is_ready and project.inference.union(bindings) == {Class(cls)}:
        return cls.name
    if (
        not owners
        and (reads := module.names.get(cls.name))
        and project.inference.union(reads) == {Class(cls)}
    ):
        return cls.name  # from a star import
    for other in (
        () if cls.name in module.identifiers or owners else project.importers.get(module_of(cls).path, ())
    ):
        for statement in other.nodes(ast.ImportFrom):
            location = (
                None if statement.level else project.imports.absolute(module.path, statement.module or "")
            )
            if (
                project.module_at(location) is module_of(cls) is not module
                and cls in module_of(cls).tree.body
            ):
                imports.append(f"from {statement.module} import {cls.name}")
                return cls.name
    raise Unspellable(cls.name)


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
    remedy="""The fix allows just the saved types, with `torch.serialization.add_safe_globals`. For NumPy,
        `ddp.numpy_types` lists them. For a whole model, a function, a subclass of `dict` or a class that
        cannot be imported, the fix passes `weights_only=False`. That runs code from the file, so it is
        unsafe; saving a `state_dict()` avoids it.""",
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

        def save(model, path):
            torch.save({"model": model.state_dict(), "args": argparse.Namespace(lr=0.1)}, path)

        def resume(model, path):
            torch.serialization.add_safe_globals([argparse.Namespace])
            checkpoint = torch.load(path)
            model.load_state_dict(checkpoint["model"])
        """,
    ),
    find=find,
)

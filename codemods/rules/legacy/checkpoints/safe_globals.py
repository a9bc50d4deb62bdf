"""Reads and writes calls of `torch.serialization.add_safe_globals`."""

import ast

from codemods.analysis.inference.import_paths import past_path_changes
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Class, External
from codemods.analysis.source import scopes
from codemods.analysis.source.file_kinds import runs_code_at_import
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    Def,
    argument,
    function_of,
    inside,
    module_of,
    parent,
    start,
    statement_of,
)
from codemods.editing.edits import Code, Imported, Insert, Part, Support
from codemods.rules.legacy.checkpoints.saves import NUMPY, SavedType, type_name
from codemods.rules.legacy.libraries.spelling import Spelling, Unspellable


def allowed_types(project: Project, call: ast.Call) -> set[SavedType] | None:
    """The types that a call allows. None if they are not all written out."""
    listed = argument(call, 0, "safe_globals")
    found: set[SavedType] = set()
    for item in listed.elts if isinstance(listed, ast.List) else [listed]:
        item = item.value if isinstance(item, ast.Starred) else item
        if isinstance(item, ast.Call) and "ddp_support.numpy_types" in project.names(item.func):
            found.add(NUMPY)
            continue
        match list(project.infer(item)) if item else []:
            case [External(name=name)]:
                found.add(name)
            case [Class(node=cls)]:
                found.add(cls)
            case _:
                return None
    return found


def allow_at_top(project: Project, first_load: ast.Call, types: set[SavedType]) -> list[Insert] | None:
    """One call for the whole file, below its imports and the classes that the call names.

    None if the file imports torch only later, or a class cannot be named there.
    """
    module = module_of(first_load)
    body = module.tree.body
    earlier = body[: next(index for index, it in enumerate(body) if inside(first_load, it))]
    imports = [it for it in earlier if isinstance(it, ast.Import | ast.ImportFrom)]
    needed = {"torch", *(it.name for it in types if isinstance(it, ast.ClassDef))}
    bindings = {name: scopes.bindings_by_scope(module, name).get(module.tree, []) for name in needed}
    defining = [statement_of(it) for group in bindings.values() for it in group]
    if not any(statement_of(it) in imports for it in bindings["torch"]):
        return None
    if not all(it in earlier for it in defining):
        return None
    first_definition = next((it for it in earlier if isinstance(it, Def | ast.ClassDef)), first_load)
    leading = [it for it in imports if start(it) < start(first_definition)]
    anchor = past_path_changes(max([*leading, *defining], key=start))
    following = body[body.index(anchor) + 1]
    spelling = Spelling(project, following)
    try:
        call, class_imports = _call(project, types, following, spelling)
    except Unspellable:
        return None
    if not all(_can_import_at_top(project, module, other) for other in class_imports.values()):
        return None
    last_import = past_path_changes(max((it for it in imports if start(it) <= start(anchor)), key=start))
    blank_lines = "\n\n" if isinstance(anchor, ast.ClassDef) else "\n"
    return [
        *spelling.imports,
        *(Insert(last_import, (line,), after=True) for line in class_imports),
        Insert(anchor, (blank_lines, Imported("torch"), *call), after=True),
    ]


def _can_import_at_top(project: Project, module: Module, other: Module) -> bool:
    """Whether importing `other` makes no cycle, and runs no code that the file's imports did not run."""
    loaded = project.loaded_from([other])
    new = set(loaded).difference(project.loaded_from([module]))
    return module not in loaded and not any(map(runs_code_at_import, new))


def allow_before(project: Project, load: ast.Call, types: set[SavedType]) -> list[Insert] | None:
    """A call directly before one load. None if a class cannot be named there."""
    statement, spelling = statement_of(load), Spelling(project, load)
    while (
        isinstance(outer := parent(statement), ast.If)
        and outer.orelse == [statement]
        and outer.col_offset == statement.col_offset
    ):
        statement = outer  # nothing can stand before an `elif`
    try:
        call, class_imports = _call(project, types, load, spelling)
    except Unspellable:
        return None
    return [
        *spelling.imports,
        *(Insert(statement, (line,)) for line in class_imports),
        Insert(statement, (_torch_at(project, load), *call)),
    ]


def _torch_at(project: Project, load: ast.Call) -> Part:
    """The load's own name for torch, so that an optional or late import stays that way."""
    owner = getattr(load.func, "value", None)
    return owner if isinstance(owner, ast.Name) and "torch" in project.names(owner) else Imported("torch")


def _call(
    project: Project, types: set[SavedType], place: ast.AST, spelling: Spelling
) -> tuple[Code, dict[str, Module]]:
    """The call's code after `torch`, and the imports of the project's classes, each with its file."""
    items: list[Part] = []
    imports: dict[str, Module] = {}
    for kind in sorted(types, key=lambda it: (it == NUMPY, type_name(it))):
        if kind == NUMPY:
            items += [", ", "*", Support("numpy_types"), f"({spelling.name(NUMPY)})"]
        elif isinstance(kind, str):
            items += [", ", spelling.name(kind)]
        else:
            items += [", ", kind.name]
            if not _is_in_scope(project, kind, place):
                imports[_import_of(project, kind, module_of(place))] = module_of(kind)
    listed = items[2:] if types == {NUMPY} else ["[", *items[1:], "]"]
    return (".serialization.add_safe_globals(", *listed, ")"), imports


def _is_in_scope(project: Project, cls: ast.ClassDef, place: ast.AST) -> bool:
    module = module_of(place)
    owners = scopes.bindings_by_scope(module, cls.name)
    if not owners:  # it may come from a star import
        return project.inference.union(module.names.get(cls.name, ())) == {Class(cls)}
    bindings = owners.get(module.tree, [])
    is_defined = all(function_of(place) or start(it) < start(place) for it in bindings)
    return len(owners) == 1 and is_defined and project.inference.union(bindings) == {Class(cls)}


def _import_of(project: Project, cls: ast.ClassDef, module: Module) -> str:
    """An import of one of the project's classes, with a module name that another file uses already."""
    source = module_of(cls)
    is_free = cls.name not in module.identifiers and not scopes.bindings_by_scope(module, cls.name)
    if is_free and source is not module and cls in source.tree.body:
        importers = project.importers.get(source.path, ())
        for statement in (it for other in importers for it in other.nodes(ast.ImportFrom) if not it.level):
            if project.module_at(project.imports.absolute(module.path, statement.module or "")) is source:
                return f"from {statement.module} import {cls.name}"
    raise Unspellable(cls.name)

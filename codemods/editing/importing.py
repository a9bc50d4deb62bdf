"""Adds the imports that a file's edits need."""

import ast
from collections.abc import Iterator, Sequence
from itertools import chain, count, takewhile

from codemods.analysis.inference.import_paths import ImportPaths, past_path_changes
from codemods.analysis.inference.project import Project
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.imports import SUPPORT_MODULE
from codemods.analysis.source.syntax import parent, text, top_statement, within
from codemods.editing.edits import Code, Imported, Insert, Replace, Support, TreeEdit
from codemods.editing.sites import Site


def wanted(edits: Sequence[TreeEdit]) -> list[Support | Imported]:
    parts = (part for edit in edits for part in getattr(edit, "code", ()))
    return list(dict.fromkeys(part for part in parts if isinstance(part, Support | Imported)))


def path_edits(project: Project, module: Module, edits: Sequence[TreeEdit], site: Site) -> Iterator[Insert]:
    """Changes sys.path in the scripts that would otherwise not let `module` find the support file."""
    needing = _needing(edits, Support)
    if _existing(project, module, SUPPORT_MODULE, _statements_before(module, needing)):
        return
    anchor, after = _import_place(module, needing)
    line, import_paths = anchor.lineno + after, project.fact(ImportPaths)
    lines = {module: line}
    if not site.is_seen_when_imported(module, line):
        loaders = project.loaders_of([module])
        paths = {loader.path for loader in loaders}
        for script in filter(import_paths.start_roots, loaders[1:]):
            lines[script] = min(
                it.lineno for it in script.imports if paths.intersection(project.loaded_by(it))
            )
    for script, line in lines.items():
        if not site.is_seen_when_started(script, line):
            anchor, after = _after_leading_imports(project, script)
            yield Insert(anchor, site.path_code(script), after)


def _after_leading_imports(project: Project, script: Module) -> tuple[ast.stmt, bool]:
    """Where a script changes sys.path: above every import of the project's files, so once is enough."""
    body = script.tree.body[ast.get_docstring(script.tree) is not None :]
    body = [node for node in body if not isinstance(node, ast.Pass)] or body  # a notebook's magics
    leading = list(
        takewhile(lambda it: isinstance(it, ast.Import | ast.ImportFrom) and not project.loaded_by(it), body)
    )
    return (leading[-1], True) if leading else (body[0], False)


def _needing(edits: Sequence[TreeEdit], kind: type) -> list[TreeEdit]:
    return [edit for edit in edits if any(isinstance(part, kind) for part in wanted([edit]))]


def with_imports(
    project: Project, module: Module, edits: Sequence[TreeEdit], site: Site | None, path: Insert | None
) -> tuple[list[TreeEdit], dict[Support | Imported, str]]:
    """The edits, after those that add the imports and `path`; and how the file spells each name."""
    first: list[TreeEdit] = [path] if path else []
    edits = [_not_before(path, edit) for edit in edits] if path else edits
    names = _library_imports(project, module, [*first, *edits], first)
    if site:
        alias = _support_import(project, module, _needing(edits, Support), site, path, first)
        names |= {part: f"{alias}.{part.name}" for part in wanted(edits) if isinstance(part, Support)}
    return [*first, *edits], names


def _support_import(
    project: Project,
    module: Module,
    needing: Sequence[TreeEdit],
    site: Site,
    path: Insert | None,
    first: list[TreeEdit],
) -> str:
    """The file's alias for the support module. Adds its import to `first`, or moves a later one up."""
    if existing := _existing(project, module, SUPPORT_MODULE, _statements_before(module, needing)):
        return scopes.bound_name(existing)
    if late := _existing(project, module, SUPPORT_MODULE, module.tree.body):
        alias, statement = scopes.bound_name(late), top_statement(late)
        if all(SUPPORT_MODULE in it.name for it in within(statement, ast.alias)):
            first.append(Replace(statement, ()))
    else:
        alias = _free_name(project, module, "ddp", SUPPORT_MODULE, f"_{SUPPORT_MODULE}")
    anchor, after = _import_place(module, needing)
    if path and (anchor.lineno, after) < (path.node.lineno, path.after):
        anchor, after = path.node, path.after
    first.append(Insert(anchor, site.import_code(module, alias), after))
    return alias


def _not_before(path: Insert, edit: TreeEdit) -> TreeEdit:
    """Moves a helper's call that would stand above the change to sys.path to just below it."""
    if not isinstance(edit, Insert) or not _needing([edit], Support):
        return edit
    is_early = (edit.node.lineno, edit.after) < (path.node.lineno, path.after)
    return Insert(path.node, edit.code, path.after) if is_early else edit


def _library_imports(
    project: Project, module: Module, edits: Sequence[TreeEdit], first: list[TreeEdit]
) -> dict[Support | Imported, str]:
    """How the file spells each `Imported` name. Missing imports are put at the front of `first`."""
    names: dict[Support | Imported, str] = {}
    if not (needing := _needing(edits, Imported)):
        return names
    anchor, after = _import_place(module, needing)
    earlier, parts = _statements_before(module, needing), wanted(needing)
    for part in dict.fromkeys(part for part in parts if isinstance(part, Imported)):
        if existing := _existing(project, module, part.name, earlier):
            name = scopes.bound_name(existing)
        else:
            is_only_imported = all(
                project.names(node) == {part.name} for node in _bindings(module, part.name)
            )
            name = (
                part.name
                if is_only_imported
                else _free_name(project, module, f"_{part.name}", f"{part.name}_")
            )
            code: Code = (f"import {part.name}" + (f" as {name}" if name != part.name else ""),)
            first.insert(0, Insert(anchor, code, after))
        names[part] = name
    return names


def _bindings(module: Module, name: str) -> list[scopes.Binding]:
    return [node for group in scopes.bindings_by_scope(module, name).values() for node in group]


def _existing(project: Project, module: Module, external: str, among: list[ast.stmt]) -> ast.alias | None:
    """The import of an external module among these statements, if nothing else takes its name."""
    for alias in module.nodes(ast.alias):
        if external in alias.name and _always_runs(module, parent(alias)) and top_statement(alias) in among:
            bindings = _bindings(module, scopes.bound_name(alias))
            if all(project.names(node) == {external} for node in bindings):
                return alias
    return None


def _always_runs(module: Module, statement: ast.AST) -> bool:
    """Whether an import is at the top level, or in the `try` or `if` that `Site.import_code` writes."""
    outer = parent(statement)
    outer = parent(outer) if isinstance(outer, ast.ExceptHandler) else outer
    if isinstance(outer, ast.If | ast.Try) and text(outer).count(f"import {SUPPORT_MODULE}") == 2:
        outer = parent(outer)
    return outer is module.tree


def _statements_before(module: Module, edits: Sequence[TreeEdit]) -> list[ast.stmt]:
    """The top-level statements above the first of these edits."""

    def limit(edit: TreeEdit) -> int:
        top = top_statement(edit.node)
        return module.tree.body.index(top) + (isinstance(edit, Insert) and edit.after and top is edit.node)

    return module.tree.body[: min(map(limit, edits))]


def _import_place(module: Module, edits: Sequence[TreeEdit]) -> tuple[ast.stmt, bool]:
    """The statement next to which new imports go, and whether they go after it."""
    body, earlier = module.tree.body, _statements_before(module, edits)
    imports = [statement for statement in earlier if isinstance(statement, ast.Import | ast.ImportFrom)]
    definitions = (node.lineno for node in earlier if isinstance(node, ast.FunctionDef | ast.ClassDef))
    first_definition = next(definitions, len(module.line_starts))
    # A call that is inserted among the imports gets its import directly above it, below any set-up code.
    for edit in edits:
        if isinstance(edit, Insert) and edit.after and [edit.node] == earlier[-1:]:
            following = body[len(earlier) :]
            if any(isinstance(statement, ast.Import | ast.ImportFrom) for statement in following):
                return edit.node, True
    if imports:
        last = max(imports, key=lambda node: (node.lineno < first_definition, node.lineno))
        return next((it for it in [past_path_changes(last)] if it in earlier), last), True
    if earlier and ast.get_docstring(module.tree) is not None:
        return body[0], True
    # In a notebook, `pass` stands for a line such as `%%time`, which must stay the first of its cell.
    return next((node for node in body if not isinstance(node, ast.Pass)), body[0]), False


def _free_name(project: Project, module: Module, *candidates: str) -> str:
    """The first candidate that is unused in this file, and in others if star imports could carry it."""
    has_star = bool(module.star_imports) or module.path in project.fact(_star_imported)

    def is_taken(name: str) -> bool:
        others = [other for other in project.modules if name in other.text] if has_star else []
        bound = [
            node for other in others for node in scopes.bindings_by_scope(other, name).get(other.tree, ())
        ]
        ours = all(project.names(node) <= {SUPPORT_MODULE, name} and project.names(node) for node in bound)
        return bool(scopes.bindings_by_scope(module, name)) or not ours

    numbered = (f"{candidates[-1]}{number}" for number in count(2))
    return next(name for name in chain(candidates, numbered) if not is_taken(name))


def _star_imported(project: Project) -> set[str | None]:
    imports = project.imports
    origins = (imports.origin(m.path, statement) for m in project.modules for statement in m.star_imports)
    return {imports.file(origin) for origin in origins if origin is not None}

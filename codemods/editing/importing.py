"""Adds the imports that a file's edits need."""

import ast
from collections.abc import Sequence

from codemods.analysis import scopes
from codemods.analysis.imports import SUPPORT_MODULE
from codemods.analysis.project import Project
from codemods.analysis.source import Module
from codemods.analysis.syntax import ancestors, parent
from codemods.editing.edits import Code, Imported, Insert, Support, TreeEdit
from codemods.editing.placement import Placement, free_name


def wanted(edits: Sequence[TreeEdit]) -> list[Support | Imported]:
    parts = (part for edit in edits for part in getattr(edit, "code", ()))
    return list(dict.fromkeys(part for part in parts if isinstance(part, Support | Imported)))


def imports_for(
    project: Project, module: Module, edits: Sequence[TreeEdit]
) -> tuple[list[TreeEdit], dict[Support | Imported, str]]:
    """The edits that add the missing imports, and how the file then spells each name."""
    needy = [edit for edit in edits if wanted([edit])]
    if not needy:
        return [], {}
    anchor, after = _place(module, needy)
    line = anchor.lineno + after
    lines: list[Code] = []
    names: dict[Support | Imported, str] = {}
    parts = wanted(needy)
    if any(isinstance(part, Support) for part in parts):
        alias = _existing(project, module, SUPPORT_MODULE, line)
        if alias is None:
            alias = free_name(project, module, "ddp", SUPPORT_MODULE, f"_{SUPPORT_MODULE}")
            lines.append(project.fact(Placement).import_code(module, alias, line))
            parts += [part for part in lines[0] if isinstance(part, Imported)]
        names |= {part: f"{alias}.{part.name}" for part in parts if isinstance(part, Support)}
    for part in dict.fromkeys(part for part in parts if isinstance(part, Imported)):
        name = _existing(project, module, part.name, line)
        if name is None:
            is_only_imported = all(
                project.names(node) == {part.name} for node in _bindings(module, part.name)
            )
            name = (
                part.name
                if is_only_imported
                else free_name(project, module, f"_{part.name}", f"{part.name}_")
            )
            lines.insert(0, (f"import {part.name}" + (f" as {name}" if name != part.name else ""),))
        names[part] = name
    return [Insert(anchor, code, after) for code in lines], names


def _bindings(module: Module, name: str) -> list[scopes.Binding]:
    return [node for group in scopes.bindings_by_scope(module, name).values() for node in group]


def _existing(project: Project, module: Module, external: str, line: int) -> str | None:
    """The name under which the file has imported something by this line, if nothing else takes that name."""
    for alias in module.nodes(ast.alias):
        if alias.lineno < line and parent(parent(alias)) is module.tree and external in alias.name:
            name = scopes.bound_name(alias)
            if all(project.names(node) == {external} for node in _bindings(module, name)):
                return name
    return None


def _place(module: Module, edits: Sequence[TreeEdit]) -> tuple[ast.stmt, bool]:
    """The statement next to which imports go, and whether after it: the last import that is early enough."""
    body = module.tree.body

    def limit(edit: TreeEdit) -> int:
        top = next(node for node in (edit.node, *ancestors(edit.node)) if parent(node) is module.tree)
        return list[ast.AST](body).index(top) + (isinstance(edit, Insert) and edit.after and top is edit.node)

    earlier = body[: min(map(limit, edits))]
    imports = [statement for statement in earlier if isinstance(statement, ast.Import | ast.ImportFrom)]
    definitions = (node.lineno for node in earlier if isinstance(node, ast.FunctionDef | ast.ClassDef))
    first_definition = next(definitions, len(module.line_starts))
    if imports:
        return max(imports, key=lambda node: (node.lineno < first_definition, node.lineno)), True
    if earlier and ast.get_docstring(module.tree) is not None:
        return body[0], True
    # In a notebook, `pass` stands for a line such as `%%time`, which must stay the first of its cell.
    return next((node for node in body if not isinstance(node, ast.Pass)), body[0]), False

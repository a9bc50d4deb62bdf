"""Applies fixes, each whole or not at all."""

from collections.abc import Sequence
from itertools import pairwise

from codemods.analysis.project import Project
from codemods.analysis.reading import read
from codemods.analysis.source import Module, Source
from codemods.editing.bundle import bundle, is_bundle
from codemods.editing.chunks import edited
from codemods.editing.edits import Edit, Fix, Splice, Support, source_of
from codemods.editing.importing import imports_for, wanted
from codemods.editing.placement import Placement
from codemods.editing.transformer import EditError
from codemods.results import Problem


def apply(project: Project, fixes: Sequence[Fix]) -> tuple[dict[str, Source], dict[Fix, str]]:
    """The files that change, and the fixes that had to be undone, each with the reason."""
    kept: list[Fix] = []
    undone: dict[Fix, str] = {}
    changed: dict[str, Source] = {}
    groups = [fixes]
    while groups:  # halving finds a bad fix among many in a few tries
        group = groups.pop()
        try:
            changed = _all_of(project, [*kept, *group])
            kept += group
        except EditError as error:
            if half := len(group) // 2:
                groups += [group[half:], group[:half]]
            else:
                undone[group[0]] = str(error)
    return changed, undone


def _all_of(project: Project, fixes: Sequence[Fix]) -> dict[str, Source]:
    by_source: dict[Source, list[Edit]] = {}
    for edit in dict.fromkeys(edit for fix in fixes for edit in fix.edits):
        by_source.setdefault(source_of(edit), []).append(edit)
    contents = {source.path: _edit(project, source, edits) for source, edits in by_source.items()}
    tree_edits = [edit for edits in by_source.values() for edit in edits if not isinstance(edit, Splice)]
    if names := {part.name for part in wanted(tree_edits) if isinstance(part, Support)}:
        path = project.fact(Placement).path
        if path in project.unreadable:
            raise EditError(f"{path} does not parse")
        existing = project.module(path)
        if project.imports.is_package(package := path.removesuffix(".py")):
            raise EditError(f"the package {package} would hide the support file; rename it")
        if existing and not is_bundle(existing):
            raise EditError(f"{path} was not written by migrate-ddp, which needs that name; rename it")
        text = bundle(names, existing)
        contents[path] = existing.encode(text) if existing else text.encode()
    changed = {}
    for path, content in contents.items():
        if path not in project.sources or project.sources[path].content != content:
            source = read(path, content)
            if isinstance(source, Problem):
                raise EditError(f"{path} would no longer parse")
            changed[path] = source
    return changed


def _edit(project: Project, source: Source, edits: list[Edit]) -> bytes:
    splices = sorted((edit for edit in edits if isinstance(edit, Splice)), key=lambda edit: edit.start)
    tree_edits = [edit for edit in edits if not isinstance(edit, Splice)]
    if (splices and tree_edits) or any(first.end > second.start for first, second in pairwise(splices)):
        raise EditError(f"two edits to {source.path} overlap")
    text = source.text
    for splice in reversed(splices):
        text = text[: splice.start] + splice.text + text[splice.end :]
    if tree_edits:
        assert isinstance(source, Module)
        imports, names = imports_for(project, source, tree_edits)
        text = edited(source, [*imports, *tree_edits], names)
    try:
        return source.encode(text)
    except UnicodeEncodeError as error:
        raise EditError(
            f"the new code cannot be written in {source.encoding}, as {source.path} is"
        ) from error

"""Applies fixes, each whole or not at all."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import Module, Source
from codemods.analysis.source.reading import read
from codemods.editing.bundle import bundle, is_bundle
from codemods.editing.edits import Edit, Fix, Insert, Splice, helpers_by_path, source_of
from codemods.editing.importing import path_edits, with_imports
from codemods.editing.line_ranges import edited
from codemods.editing.placement import Placement
from codemods.editing.programs import ExpectedHelpers
from codemods.editing.sites import Site
from codemods.editing.transformer import EditError
from codemods.results import Problem


def apply(
    project: Project, fixes: Sequence[Fix], expected_helpers: ExpectedHelpers = dict
) -> tuple[dict[str, Source], dict[Fix, str]]:
    """The files that change, and the fixes that had to be undone, each with the reason."""
    kept: list[Fix] = []
    undone: dict[Fix, str] = {}
    changed: dict[str, Source] = {}
    placement = cache(lambda: Placement(project, fixes, expected_helpers))
    groups = [fixes]
    while groups:  # halving finds a bad fix among many in a few tries
        group = groups.pop()
        try:
            changed = _all_of(project, [*kept, *group], placement)
            kept += group
        except EditError as error:
            if half := len(group) // 2:
                groups += [group[half:], group[:half]]
            else:
                undone[group[0]] = str(error)
    return changed, undone


def _all_of(project: Project, fixes: Sequence[Fix], placement: Callable[[], Placement]) -> dict[str, Source]:
    by_source: dict[Source, list[Edit]] = {}
    for edit in dict.fromkeys(edit for fix in fixes for edit in fix.edits):
        by_source.setdefault(source_of(edit), []).append(edit)
    sites: dict[Source, Site] = {}
    paths: dict[Source, Insert] = {}
    helpers: dict[str, set[str]] = {}
    for path, names in helpers_by_path(fixes).items():
        module = project.module(path)
        assert module
        site = sites[module] = placement().site_for(module, names)
        helpers.setdefault(site.path, set()).update(names)
        tree_edits = [edit for edit in by_source[module] if not isinstance(edit, Splice)]
        for change in path_edits(project, module, tree_edits, site):
            script = source_of(change)
            if project.options.only is not None and script.path not in project.options.only:
                raise EditError(f"{script.path} must change too, or {path} would not find {site.path}")
            if paths.setdefault(script, change) != change:
                raise EditError(f"{script.path} would need two folders on sys.path")
    contents = {
        source.path: _edit(project, source, by_source.get(source, []), sites.get(source), paths.get(source))
        for source in {**by_source, **paths}
    }
    for path in helpers.keys() - project.sources.keys():  # a deleted file gets back the helpers in use
        helpers[path] |= placement().helpers_in_use(path)
    contents |= {path: _support_file(project, path, names) for path, names in helpers.items()}
    changed = {}
    for path, content in contents.items():
        if path not in project.sources or project.sources[path].content != content:
            source = read(path, content)
            if isinstance(source, Problem):
                raise EditError(f"{path} would no longer parse")
            changed[path] = source
    return changed


def _support_file(project: Project, path: str, names: set[str]) -> bytes:
    if path in project.unreadable:
        raise EditError(f"{path} does not parse")
    existing = project.module(path)
    if project.imports.is_package(package := path.removesuffix(".py")):
        raise EditError(f"the package {package} would hide the support file; rename it")
    if existing and not is_bundle(existing):
        raise EditError(f"{path} was not written by migrate-ddp, which needs that name; rename it")
    text = bundle(names, existing)
    return existing.encode(text) if existing else text.encode()


def _edit(
    project: Project, source: Source, edits: list[Edit], site: Site | None, path: Insert | None
) -> bytes:
    splices = sorted((edit for edit in edits if isinstance(edit, Splice)), key=lambda edit: edit.start)
    tree_edits = [edit for edit in edits if not isinstance(edit, Splice)]
    if (splices and (tree_edits or path)) or any(
        first.end > second.start for first, second in pairwise(splices)
    ):
        raise EditError(f"two edits to {source.path} overlap")
    text = source.text
    for splice in reversed(splices):
        text = text[: splice.start] + splice.text + text[splice.end :]
    if tree_edits or path:
        assert isinstance(source, Module)
        text = edited(source, *with_imports(project, source, tree_edits, site, path))
    try:
        return source.encode(text)
    except UnicodeEncodeError as error:
        raise EditError(
            f"the new code cannot be written in {source.encoding}, as {source.path} is"
        ) from error

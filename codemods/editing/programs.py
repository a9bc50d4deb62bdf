"""Groups the modules that may run in one process, and so must share a support file."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, cached_property

from codemods.analysis.inference.import_paths import SPLITS_A_MODEL, ImportPaths, root_of_top
from codemods.analysis.inference.project import Project
from codemods.analysis.source.file_kinds import is_test
from codemods.analysis.source.files import Module
from codemods.analysis.source.imports import folders_above
from codemods.analysis.source.notebook import Notebook
from codemods.editing.bundle import joins_the_job
from codemods.editing.edits import Fix, helpers_by_path
from codemods.editing.sites import support_imports

ExpectedHelpers = Callable[[], Mapping[str, set[str]]]
"""Returns the helpers that each file will need once all the rules have run."""


class Programs:
    """A union-find over modules, the folders on their sys.path, and distributions."""

    def __init__(self, project: Project, fixes: Sequence[Fix], expected_helpers: ExpectedHelpers) -> None:
        self._project, self._fixes, self._expected_helpers = project, fixes, expected_helpers
        self._import_paths = project.fact(ImportPaths)
        self._needs = helpers_by_path(fixes)
        self._leaders: dict[Hashable, Hashable] = {}
        self._needs_support = cache(self._needs_helpers)

    def _leader(self, member: Hashable) -> Hashable:
        while (above := self._leaders.get(member, member)) != member:
            self._leaders[member] = self._leaders.get(above, above)
            member = above
        return member

    def _join(self, first: Hashable, *others: Hashable) -> None:
        for other in others:
            self._leaders[self._leader(other)] = self._leader(first)

    @cached_property
    def by_module(self) -> dict[Module, tuple[Module, ...]]:
        project, import_paths = self._project, self._import_paths
        own = [module for module in project.modules if import_paths.distribution(module) is None]
        for module in project.modules:
            if (distribution := import_paths.distribution(module)) is not None:
                self._join(("distribution", distribution), module)
        roots = {root_of_top(top) for module in own for top in import_paths.tops[module]}
        for module in own:
            self._join(module, *map(root_of_top, import_paths.tops[module]))
        splitting = project.loaders_of(it for it in project.modules if SPLITS_A_MODEL.search(it.text))
        loaded = project.loaded_from(it for it in splitting if can_be_converted(it))
        for module in filter(self._counts, loaded):
            self._join(module, *self._imports_of(module))
        for paths in (helpers_by_path([fix]) for fix in self._fixes):
            if len(paths) > 1 and joins_the_job({name for names in paths.values() for name in names}):
                self._join(*map(project.module, paths))
        for script in (module for module in own if not import_paths.tops[module]):
            beside = [root for root in import_paths.start_roots(script) if root in roots][:1]
            above = (folder for folder in folders_above(script.path) if folder in roots)
            self._join(script, (*beside, *self._imports_of(script), *above, "scripts alone")[0])
        members: dict[Hashable, list[Module]] = {}
        for module in project.modules:
            members.setdefault(self._leader(module), []).append(module)
        return {module: program for program in map(tuple, members.values()) for module in program}

    def _imports_of(self, module: Module) -> list[Module]:
        imported = filter(None, map(self._project.module, self._project.imported_by(module)))
        return list(filter(self._counts, imported))

    def _counts(self, module: Module) -> bool:
        """Whether a module belongs to its importer's program. An installed one does if it needs helpers."""
        distribution = self._import_paths.distribution(module)
        return distribution is None or self._needs_support(distribution)

    def _needs_helpers(self, distribution: str) -> bool:
        modules = self._import_paths.modules_of(distribution)
        if any(it.path in self._needs or any(support_imports(it)) for it in modules):
            return True
        return any(module.path in self._expected_helpers() for module in modules)


def can_be_converted(module: Module) -> bool:
    return not isinstance(module, Notebook) and not is_test(module)

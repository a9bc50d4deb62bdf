"""Chooses the support file that each module imports.

A program gets one file, since the helpers of a job share their state. Programs that share no code each get
their own, and so does an installed package, which must be complete in itself.
"""

import ast
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from posixpath import basename, commonpath, dirname, join

from codemods.analysis.file_kinds import is_test
from codemods.analysis.imports import SUPPORT_MODULE, folders_above
from codemods.analysis.loading import ABOVE, SPLITS_A_MODEL, Loading, root_of_top
from codemods.analysis.notebook import Notebook
from codemods.analysis.packaging import BESIDE_THE_LIBRARY, PACKAGING_FILES
from codemods.analysis.project import SUPPORT_FILE, Project
from codemods.analysis.source import Module
from codemods.editing.bundle import joins_the_job
from codemods.editing.edits import Fix, helpers_by_path
from codemods.editing.sites import Site, support_imports
from codemods.editing.transformer import EditError

Foresee = Callable[[], Mapping[str, set[str]]]
"""Gives the helpers that each file will need once all the rules have run."""


class Placement:
    def __init__(self, project: Project, fixes: Sequence[Fix], foresee: Foresee) -> None:
        self._project, self._fixes, self._foresee = project, fixes, foresee
        self._loading = project.fact(Loading)
        self._needs = helpers_by_path(fixes)
        self._leaders: dict[Hashable, Hashable] = {}
        self._site_of_program = cache(self._choose)
        self._is_needy = cache(self._needs_helpers)

    def site_for(self, module: Module, helpers: set[str]) -> Site:
        site = self._site_of_program(self._programs[module])
        distribution = self._loading.distribution(module)
        own = self._imported_site(module, site)
        if own is None and distribution is not None and not self._may_use(distribution, site):
            own = self._in_distribution(distribution)
        if own and own.path != site.path and joins_the_job(helpers):
            raise EditError(
                f"{module.path} can only use {own.path}, and the rest of its program uses {site.path}, "
                "but a job needs one file; make the one package import the other"
            )
        return own or site

    def helpers_in_use(self, path: str) -> set[str]:
        """The names that the project's code already takes from a support file."""
        project = self._project
        users = (
            it for it in project.modules if any(support_imports(it)) and self.site_for(it, set()).path == path
        )
        accesses = (node for module in users for node in module.nodes(ast.Attribute))
        return {node.attr for node in accesses if project.names(node.value) == {SUPPORT_MODULE}}

    # Which modules form a program

    def _leader(self, member: Hashable) -> Hashable:
        while (above := self._leaders.get(member, member)) != member:
            self._leaders[member] = self._leaders.get(above, above)
            member = above
        return member

    def _join(self, first: Hashable, *others: Hashable) -> None:
        for other in others:
            self._leaders[self._leader(other)] = self._leader(first)

    @cached_property
    def _programs(self) -> dict[Module, tuple[Module, ...]]:
        project, loading = self._project, self._loading
        own = [module for module in project.modules if loading.distribution(module) is None]
        for module in project.modules:
            if (distribution := loading.distribution(module)) is not None:
                self._join(("distribution", distribution), module)
        roots = {root_of_top(top) for module in own for top in loading.tops[module]}
        for module in own:
            self._join(module, *map(root_of_top, loading.tops[module]))
        splitting = loading.loaders_of(it for it in project.modules if SPLITS_A_MODEL.search(it.text))
        for module in filter(self._counts, loading.loaded_from(filter(_can_be_converted, splitting))):
            self._join(module, *self._imports_of(module))
        for paths in (helpers_by_path([fix]) for fix in self._fixes):
            if len(paths) > 1 and joins_the_job({name for names in paths.values() for name in names}):
                self._join(*map(project.module, paths))
        for script in (module for module in own if not loading.tops[module]):
            beside = [root for root in loading.start_roots(script) if root in roots][:1]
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
        """An installed package that needs no helper is left as it is, like any other library."""
        distribution = self._loading.distribution(module)
        return distribution is None or self._is_needy(distribution)

    def _needs_helpers(self, distribution: str) -> bool:
        modules = self._modules_of(distribution)
        if any(it.path in self._needs or any(support_imports(it)) for it in modules):
            return True
        return any(module.path in self._foresee() for module in modules)

    def _modules_of(self, distribution: str) -> list[Module]:
        return [it for it in self._project.modules if self._loading.distribution(it) == distribution]

    # Where a program's file goes

    def _choose(self, program: tuple[Module, ...]) -> Site:
        project, loading = self._project, self._loading
        if used := next(
            filter(None, (self._imported_site(module, None, program) for module in program)), None
        ):
            return used
        distributions = sorted({it for it in map(loading.distribution, program) if it is not None})
        sites = [self._in_distribution(it) for it in distributions]
        if not sites:
            folder = self._best(program, self._flat_candidates(program))
            return Site(project, folder, folder)

        def merit(site: Site) -> int:
            needs = {**self._foresee(), **self._needs}
            served = (
                it for name in distributions if self._may_use(name, site) for it in self._modules_of(name)
            )
            return sum(joins_the_job(needs.get(module.path, set())) for module in served)

        return max(sites, key=merit) if len(sites) > 1 else sites[0]

    def _flat_candidates(self, program: Sequence[Module]) -> set[str]:
        loading, imports = self._loading, self._project.imports
        tops = {top for module in program for top in loading.tops[module] if top}
        if not tops:
            scripts = [it for it in program if "torch" in it.text and _can_be_converted(it)] or program
            return {
                commonpath(
                    [root.removeprefix(ABOVE) for it in scripts for root in loading.start_roots(it)] or [""]
                )
            }
        # A module on sys.path hides a folder of its name that has no `__init__.py`, wherever that is.
        folders = [top for top in tops if not imports.file(top)]
        roots = {*map(dirname, tops), *(it for module in program for it in loading.start_roots(module))}
        return {
            it for it in roots - {ABOVE} if not any(imports.file(join(it, basename(top))) for top in folders)
        }

    def _best(self, program: Sequence[Module], folders: Iterable[str]) -> str:
        """The folder that the most imported modules see by themselves, and then the most scripts."""

        def cost(folder: str) -> tuple[int, int, int, str]:
            site, modules = (
                Site(self._project, folder, folder),
                [it for it in program if _can_be_converted(it)],
            )
            blind = sum(not site.is_seen_when_imported(it, len(it.line_starts)) for it in modules)
            appends = sum(not site.is_seen_when_started(it, len(it.line_starts)) for it in modules)
            return blind, appends, -len(commonpath([folder, program[0].path])), folder

        return min(folders, key=cost, default="")

    def _imported_site(
        self, module: Module, likely: Site | None, program: Sequence[Module] = ()
    ) -> Site | None:
        """The support file that a module imports already."""
        project = self._project
        for statement in support_imports(module):
            if isinstance(statement, ast.ImportFrom) and statement.module != SUPPORT_MODULE:
                folder = project.imports.origin(module.path, statement) or ""
                folder = folder.removesuffix(SUPPORT_MODULE).rstrip("/")
                initial = project.module_at(folder)
                return Site(
                    project, folder, root_of_top(self._loading.package_top(initial) if initial else folder)
                )
            existing = [
                dirname(it) for it in (*project.sources, *project.unreadable) if basename(it) == SUPPORT_FILE
            ]
            if likely and likely.root in (likely.folder, ABOVE) and likely.folder in existing:
                return likely
            if existing:
                folder = self._best(program or [module], existing)
                is_package = folder == "" and "" in self._loading.installed
                return Site(project, folder, ABOVE if is_package else folder)
        return None

    def _in_distribution(self, distribution: str) -> Site:
        """The package whose `__init__.py` loads the least of the others, which could then not import it."""
        project, loading = self._project, self._loading
        tops = sorted(top for top, folder in loading.installed.items() if folder == distribution)
        packages = [top for top in tops if top in project.imports.children]
        if not packages:
            paths = (join(distribution, name) for name in PACKAGING_FILES)
            if not any(SUPPORT_MODULE in project.sources[it].text for it in paths if it in project.sources):
                raise EditError(f"{tops[0]}.py is installed alone; add {SUPPORT_MODULE} to its `py_modules`")
            return Site(project, dirname(tops[0]), dirname(tops[0]))

        def cost(package: str) -> tuple[bool, int, bool, int]:
            loaded = loading.loaded_from(filter(None, [project.module_at(package)]))
            outside = sum(not it.path.startswith(f"{package}/") for it in loaded)
            size = sum(it.path.startswith(f"{package}/") for it in project.modules)
            return (
                join(package, SUPPORT_FILE) not in project.sources,
                outside,
                basename(package) in BESIDE_THE_LIBRARY,
                -size,
            )

        package = min(packages, key=cost)
        return Site(project, package, root_of_top(package))

    def _may_use(self, distribution: str, site: Site) -> bool:
        """Whether a site is in a distribution, or in a package that it depends on already."""
        loading = self._loading
        if loading.installed.get(site.folder) == distribution:
            return True
        tops = (top for it in self._modules_of(distribution) for _, top in loading.absolute_imports(it))
        return site.folder != site.root and site.folder in tops


def _can_be_converted(module: Module) -> bool:
    return not isinstance(module, Notebook) and not is_test(module)

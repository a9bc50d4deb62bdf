"""Chooses the support file that each module imports.

A program gets one file, since the helpers of a job share their state. Programs that share no code each get
their own, and so does an installed package, which cannot import from the rest of the repository.
"""

import ast
from collections.abc import Iterable, Sequence
from functools import cache
from posixpath import basename, commonpath, dirname, join

from codemods.analysis.inference.import_paths import ABOVE, ImportPaths, root_of_top
from codemods.analysis.inference.packaging import BESIDE_THE_LIBRARY, PACKAGING_FILES
from codemods.analysis.inference.project import SUPPORT_FILE, Project
from codemods.analysis.source.files import Module
from codemods.analysis.source.imports import SUPPORT_MODULE
from codemods.editing.bundle import joins_the_job
from codemods.editing.edits import Fix, helpers_by_path
from codemods.editing.programs import ExpectedHelpers, Programs, can_be_converted
from codemods.editing.sites import Site, support_imports
from codemods.editing.transformer import EditError


class Placement:
    def __init__(self, project: Project, fixes: Sequence[Fix], expected_helpers: ExpectedHelpers) -> None:
        self._project, self._expected_helpers = project, expected_helpers
        self._import_paths = project.fact(ImportPaths)
        self._needs = helpers_by_path(fixes)
        self._programs = Programs(project, fixes, expected_helpers)
        self._site_of_program = cache(self._choose)

    def site_for(self, module: Module, helpers: set[str]) -> Site:
        site = self._site_of_program(self._programs.by_module[module])
        distribution = self._import_paths.distribution(module)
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

    def _choose(self, program: tuple[Module, ...]) -> Site:
        project, import_paths = self._project, self._import_paths
        for module in program:
            if used := self._imported_site(module, None, program):
                return used
        distributions = sorted({it for it in map(import_paths.distribution, program) if it is not None})
        sites = [self._in_distribution(it) for it in distributions]
        if not sites:
            folder = self._best(program, self._flat_candidates(program))
            return Site(project, folder, folder)

        def merit(site: Site) -> int:
            needs = {**self._expected_helpers(), **self._needs}
            served = (
                it
                for name in distributions
                if self._may_use(name, site)
                for it in import_paths.modules_of(name)
            )
            return sum(joins_the_job(needs.get(module.path, set())) for module in served)

        return max(sites, key=merit) if len(sites) > 1 else sites[0]

    def _flat_candidates(self, program: Sequence[Module]) -> set[str]:
        """The folders in which the support file could be a top-level module of a program."""
        import_paths, imports = self._import_paths, self._project.imports
        tops = {top for module in program for top in import_paths.tops[module] if top}
        if not tops:
            scripts = [it for it in program if "torch" in it.text and can_be_converted(it)] or program
            starts = [root.removeprefix(ABOVE) for it in scripts for root in import_paths.start_roots(it)]
            return {commonpath(starts or [""])}
        # A module on sys.path hides a folder of its name that has no `__init__.py`, wherever that is.
        folders = [top for top in tops if not imports.file(top)]
        roots = {*map(dirname, tops), *(it for module in program for it in import_paths.start_roots(module))}
        return {
            it for it in roots - {ABOVE} if not any(imports.file(join(it, basename(top))) for top in folders)
        }

    def _best(self, program: Sequence[Module], folders: Iterable[str]) -> str:
        """The folder that needs the fewest changes to sys.path: for imported modules first, then scripts."""
        modules = list(filter(can_be_converted, program))

        def cost(folder: str) -> tuple[int, int, int, str]:
            site = Site(self._project, folder, folder)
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
                    project,
                    folder,
                    root_of_top(self._import_paths.package_top(initial) if initial else folder),
                )
            existing = [
                dirname(it) for it in (*project.sources, *project.unreadable) if basename(it) == SUPPORT_FILE
            ]
            if likely and likely.root in (likely.folder, ABOVE) and likely.folder in existing:
                return likely
            if existing:
                folder = self._best(program or [module], existing)
                is_package = folder == "" and "" in self._import_paths.installed
                return Site(project, folder, ABOVE if is_package else folder)
        return None

    def _in_distribution(self, distribution: str) -> Site:
        """The site in a distribution: the package that imports the fewest others, to avoid a cycle."""
        project, import_paths = self._project, self._import_paths
        tops = sorted(top for top, folder in import_paths.installed.items() if folder == distribution)
        packages = [top for top in tops if top in project.imports.children]
        if not packages:
            paths = (join(distribution, name) for name in PACKAGING_FILES)
            if not any(SUPPORT_MODULE in project.sources[it].text for it in paths if it in project.sources):
                raise EditError(f"{tops[0]}.py is installed alone; add {SUPPORT_MODULE} to its `py_modules`")
            return Site(project, dirname(tops[0]), dirname(tops[0]))

        def cost(package: str) -> tuple[bool, int, bool, int]:
            loaded = project.loaded_from([project.module_at(package)])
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
        """Whether a distribution may import a site: it is its own, or in a package that it imports anyway."""
        import_paths = self._import_paths
        if import_paths.installed.get(site.folder) == distribution:
            return True
        tops = (
            top
            for it in import_paths.modules_of(distribution)
            for _, top in import_paths.absolute_imports(it)
        )
        return site.folder != site.root and site.folder in tops

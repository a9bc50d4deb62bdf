"""Where a project's support file lives, and how each file imports it."""

import ast
from collections import Counter
from itertools import chain, count
from keyword import iskeyword
from posixpath import basename, commonpath, dirname, join, relpath

from codemods.analysis import scopes
from codemods.analysis.imports import SUPPORT_MODULE, folders_above
from codemods.analysis.notebook import Notebook
from codemods.analysis.project import SUPPORT_FILE, Project
from codemods.analysis.source import Module
from codemods.analysis.syntax import has_main_guard, module_of, parent
from codemods.analysis.wrapping import wraps
from codemods.editing.edits import Code, Imported

_NOT_THE_LIBRARY = ("test", "tests", "docs", "doc", "example", "examples", "scripts", "tools", "benchmarks")


class Placement:
    """In a library the file goes into the package, so that it is installed; else next to the scripts."""

    def __init__(self, project: Project) -> None:
        self._project = project
        existing = sorted(
            (path for path in (*project.sources, *project.unreadable) if basename(path) == SUPPORT_FILE),
            key=len,
        )
        self._home = dirname(existing[0]) if existing else self._choose_home()
        self.path = join(self._home, SUPPORT_FILE)
        self._root = self._import_root(self.path)
        self._package = relpath(self._home or ".", self._root or ".").replace("/", ".").strip(".")

    def _import_root(self, path: str) -> str:
        """The folder that must be on sys.path to import a file by its full name."""
        is_package = self._project.imports.is_package
        return next((it for it in folders_above(path) if not (is_package(it) and _is_name(basename(it)))), "")

    def _choose_home(self) -> str:
        project = self._project
        users = [module.path for module in project.mentioning("torch") or project.modules]
        users = [path for path in users if path.endswith(".py")] or users
        packages: Counter[str] = Counter()
        for path in users:
            root = self._import_root(path)
            top = join(root, relpath(path, root or ".").split("/")[0])
            if top != path and basename(top) not in _NOT_THE_LIBRARY:
                packages[top] += 1
        for package, _ in packages.most_common(1):
            has_no_scripts = all(
                m.path.startswith(f"{package}/") or _is_auxiliary(m.path) for m in project.modules
            )
            if has_no_scripts or (self._is_installed(package) and not self._is_flat()):
                return package
        models = {module_of(node).path for node in (*project.classes.modules, *project.fact(wraps))}
        core = [path for path in users if path in models and not _is_auxiliary(path)]
        return commonpath([self._import_root(path) for path in core or users])

    def _is_installed(self, package: str) -> bool:
        files = (
            join(folder, name)
            for folder in folders_above(package)
            for name in ("setup.py", "pyproject.toml", "setup.cfg")
        )
        sources = (source.text for path in files if (source := self._project.sources.get(path)))
        return any(
            word in text
            for text in sources
            for word in ("packages", "[project]", "[build-system]", "[tool.poetry]")
        )

    def _is_flat(self) -> bool:
        """Whether the project's own folder is a package, so that the packages in it are not top-level."""
        return self._project.imports.is_package("")

    def import_code(self, module: Module, alias: str, before_line: int) -> Code:
        """The statements that bind the support file to `alias`, for a place in a module."""
        imports = self._project.imports
        renamed = SUPPORT_MODULE + (f" as {alias}" if alias != SUPPORT_MODULE else "")
        is_relative = any(statement.level for statement in module.nodes(ast.ImportFrom))
        if imports.is_package(self._home) and self._home in folders_above(module.path):
            depth = list(folders_above(module.path)).index(self._home)
            if is_relative or not self._may_run_as_script(module, depth):
                return (f"from {'.' * (depth + 1)} import {renamed}",)
        statement = f"from {self._package} import {renamed}" if self._package else f"import {renamed}"
        if self._root_is_on_path(module, before_line, is_relative):
            return (statement,)
        steps = relpath(self._root or ".", dirname(module.path) or ".")
        if isinstance(module, Notebook):
            return (Imported("sys"), f".path.append({steps!r})\n{statement}")
        os = Imported("os")
        here = (os, ".path.dirname(", os, ".path.abspath(__file__))")
        return (Imported("sys"), ".path.append(", os, ".path.join(", *here, f", {steps!r}))\n{statement}")

    def _may_run_as_script(self, module: Module, depth: int) -> bool:
        """Whether a file in the support file's package may be run, or imported, without that package."""
        if not module.path.endswith(".py") or has_main_guard(module):
            return True
        roots = self._roots_used_for(module.path)
        named = module.path in self._project.importers
        if self._home == self._root:
            return bool(roots) or not (named or basename(module.path) == "__init__.py" or depth)
        return bool(roots - {self._root})

    def _absolute_imports(self, module: Module) -> list[tuple[ast.stmt, str, str]]:
        """Each absolute import of the project's files: its statement, its dotted name and its root."""
        named: list[tuple[ast.stmt, str]] = [
            (node, alias.name) for node in module.nodes(ast.Import) for alias in node.names
        ]
        for node in module.nodes(ast.ImportFrom):
            if not node.level:
                named += [
                    (node, node.module or ""),
                    *((node, f"{node.module}.{alias.name}") for alias in node.names),
                ]
        found = ((node, name, self._project.imports.root(module.path, name)) for node, name in named)
        return [(node, name, dirname(top)) for node, name, top in found if top]

    def _roots_used_for(self, path: str) -> set[str]:
        """The folders from which absolute imports reach a file."""
        stem = (
            basename(dirname(path)) if basename(path) == "__init__.py" else basename(path).removesuffix(".py")
        )
        imports = self._project.imports
        found = (
            entry
            for module in self._project.modules
            if stem in module.text
            for entry in self._absolute_imports(module)
        )
        return {root for _, name, root in found if imports.file(join(root, *name.split("."))) == path}

    def _scripts_above(self, path: str) -> list[str]:
        """The files that can be started and then import this one, however indirectly."""
        queue, importers = [path], self._project.importers
        for imported in queue:
            queue += [importer.path for importer in importers.get(imported, ()) if importer.path not in queue]
        modules = filter(None, map(self._project.module, queue))
        return [m.path for m in modules if m.path not in importers or has_main_guard(m)]

    def _root_is_on_path(self, module: Module, before_line: int, is_relative: bool) -> bool:
        if dirname(module.path) == self._root:
            return True
        # A later import shows the same, unless the file changes sys.path in between.
        last_line = before_line if "sys.path" in module.text else len(module.line_starts)
        earlier = (entry for entry in self._absolute_imports(module) if entry[0].lineno < last_line)
        if any(root == self._root and parent(node) is module.tree for node, _, root in earlier):
            return True
        if isinstance(module, Notebook) or (has_main_guard(module) and not is_relative):
            return False
        scripts = self._scripts_above(module.path)
        if module.path not in scripts and {dirname(path) for path in scripts} == {self._root}:
            return True
        in_package = self._project.imports.is_package(dirname(module.path))
        roots = self._roots_used_for(module.path)
        return roots == {self._root} if roots else in_package and self._import_root(module.path) == self._root


def _is_name(text: str) -> bool:
    return text.isidentifier() and not iskeyword(text)


def _is_auxiliary(path: str) -> bool:
    return path.split("/")[0] in ("test", "tests", "docs") or basename(path) in ("setup.py", "conftest.py")


def free_name(project: Project, module: Module, *candidates: str) -> str:
    """The first name that neither the file uses nor, if a star import leads in or out, another file."""
    has_star = bool(_star_imports(module)) or module.path in project.fact(_star_imported)

    def is_taken(name: str) -> bool:
        others = [other for other in project.modules if name in other.text] if has_star else []
        bound = [
            node for other in others for node in scopes.bindings_by_scope(other, name).get(other.tree, ())
        ]
        ours = all(project.names(node) <= {SUPPORT_MODULE, name} and project.names(node) for node in bound)
        return bool(scopes.bindings_by_scope(module, name)) or not ours

    numbered = (f"{candidates[-1]}{number}" for number in count(2))
    return next(name for name in chain(candidates, numbered) if not is_taken(name))


def _star_imports(module: Module) -> list[ast.ImportFrom]:
    return [statement for statement in module.nodes(ast.ImportFrom) if statement.names[0].name == "*"]


def _star_imported(project: Project) -> set[str | None]:
    imports = project.imports
    origins = (imports.origin(m.path, statement) for m in project.modules for statement in _star_imports(m))
    return {imports.file(origin) for origin in origins if origin is not None}

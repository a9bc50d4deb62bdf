"""A place for the support file, and which modules can import it there."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from posixpath import dirname, join, relpath

from codemods.analysis.inference.import_paths import (
    ABOVE,
    ImportPaths,
    has_relative_import,
    path_changes,
    root_of_top,
)
from codemods.analysis.inference.project import SUPPORT_FILE, Project
from codemods.analysis.source.files import Module
from codemods.analysis.source.imports import SUPPORT_MODULE, folders_above
from codemods.analysis.source.notebook import Notebook
from codemods.analysis.source.syntax import parent, text
from codemods.editing.edits import Code, Imported
from codemods.editing.transformer import EditError


@dataclass(frozen=True)
class Site:
    project: Project
    folder: str
    root: str
    """The folder on sys.path: `folder` itself, or the one above if `folder` is imported as a package."""

    @property
    def path(self) -> str:
        return join(self.folder, SUPPORT_FILE)

    @property
    def _import_paths(self) -> ImportPaths:
        return self.project.fact(ImportPaths)

    def import_code(self, module: Module, alias: str) -> Code:
        """The statement that binds the support file to `alias`."""
        plain = f"import {SUPPORT_MODULE}" + (f" as {alias}" if alias != SUPPORT_MODULE else "")
        around, tops = list(folders_above(module.path)), self._import_paths.tops[module]
        starts = self._import_paths.start_roots(module)
        relative = f"from {'.' * (around.index(self.folder) + 1)} {plain}" if self.folder in around else ""
        if self.folder == self.root:
            # If the module is also imported as part of a package, this folder may not be on sys.path.
            has_two_names = relative and any(f"{self.folder}/".startswith(f"{top}/") for top in tops)
            return (f"try:\n    {plain}\nexcept ImportError:\n    {relative}" if has_two_names else plain,)
        as_part = self.folder in tops or self.root in starts
        if relative and as_part and (has_relative_import(module) or (tops == {self.folder} and not starts)):
            return (relative,)
        if self.root != ABOVE:
            return (f"from {relpath(self.folder, self.root or '.').replace('/', '.')} {plain}",)
        # The project's folder is the package. Its name varies by clone, and scripts run outside it.
        is_inside = (
            f'(__package__ or "").count(".") >= {len(around) - 1}' if dirname(module.path) else "__package__"
        )
        return (f"if {is_inside}:\n    {relative}\nelse:\n    {plain}",) if self.folder in tops else (plain,)

    def path_code(self, script: Module) -> Code:
        """The statement with which a script puts the root on sys.path."""
        if self._is_hidden_from(script):
            raise EditError(f"a file beside {script.path} hides the package {self.folder}; rename it")
        if isinstance(script, Notebook):
            return (Imported("sys"), f".path.append({self._steps(script)!r})")
        # A file that is also imported must leave its importer's path alone.
        start = "if not __package__:  # run as a script\n    " if self._import_paths.tops[script] else ""
        os = Imported("os")
        here: Code = (os, ".path.dirname(", os, ".path.abspath(__file__))")
        if (steps := self._steps(script)) != ".":
            here = (os, ".path.join(", *here, f", {steps!r})")
        return (start, Imported("sys"), ".path.append(", *here, ")")

    def _steps(self, script: Module) -> str:
        return relpath("." if self.root in ("", ABOVE) else self.root, dirname(script.path) or ".")

    def _is_hidden_from(self, script: Module) -> bool:
        name = relpath(self.folder or ".", self.root or ".").split("/")[0]
        is_package = self.root not in (self.folder, ABOVE)
        return is_package and bool(self.project.imports.file(join(dirname(script.path), name)))

    def _is_importable_with(self, top: str) -> bool:
        """Whether the support file can be imported whenever this top-level package or module can."""
        installed = self._import_paths.installed
        if self.root == ABOVE:
            return top == "" or root_of_top(top) == ""
        # A package that was installed can be imported without its neighbours.
        is_same_source = top not in installed or (
            self.folder != self.root and installed[top] == installed.get(self.folder)
        )
        return root_of_top(top) == self.root and is_same_source and self.root in self._import_paths.sure_roots

    def is_seen_when_imported(self, module: Module, line: int) -> bool:
        """Whether a module finds the file whoever imports it."""
        return all(map(self._is_importable_with, self._import_paths.tops[module])) or self._has_root_on_path(
            module, line
        )

    def is_seen_when_started(self, script: Module, line: int) -> bool:
        roots = {self.root, ""} if self.root == ABOVE else {self.root}
        return self._import_paths.start_roots(script) <= roots or self._has_root_on_path(script, line)

    def _has_root_on_path(self, module: Module, line: int) -> bool:
        """Whether a file's own code proves that the root is on sys.path before a line."""
        steps = self._steps(module)
        ending = "abspath(__file__)))" if steps == "." else f"abspath(__file__)), {steps!r}))"
        endings = (ending, f".append({steps!r})") if isinstance(module, Notebook) else ending
        if any(it.lineno < line and code.endswith(endings) for it, code in path_changes(module).items()):
            return True
        # A later import shows the same, unless sys.path changes in between.
        later = (it for it in module.tree.body if it.lineno >= line)
        change = next((it.lineno for it in later if self._import_paths.changes_path(module, it)), None)
        return any(
            parent(statement) is module.tree and (change is None or statement.lineno <= change)
            for statement, top in self._import_paths.absolute_imports(module)
            if self._is_importable_with(top)
        )


def support_imports(module: Module) -> Iterator[ast.Import | ast.ImportFrom]:
    return (it for it in module.imports if SUPPORT_MODULE in module.text and SUPPORT_MODULE in text(it))

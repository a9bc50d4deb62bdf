"""How Python loads each file: by its path, with `-m`, or through an import.

    python tools/train.py     # tools/ is on sys.path, and the project's folder is not
    python -m tools.train     # the other way round

A *root* is a folder on sys.path. A *top* is the location of the first name in an absolute import: the top of
`import models.resnet` is the folder models/.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import takewhile
from keyword import iskeyword
from posixpath import basename, dirname, join, relpath

from codemods.analysis.inference.packaging import installed
from codemods.analysis.inference.project import Project
from codemods.analysis.source.file_kinds import is_test, runs_code_at_import
from codemods.analysis.source.files import Module, per_file
from codemods.analysis.source.imports import folders_above
from codemods.analysis.source.notebook import Notebook
from codemods.analysis.source.syntax import block_of, has_main_guard, parent

ABOVE = ".."
"""The root of a project whose own folder is imported as a package. Its top is the empty location."""

Import = ast.Import | ast.ImportFrom
_WITH_DASH_M = re.compile(r"\b(?:python[\d.]*|torchrun)\b[^\n;|&]*?\s-m\s+(?:--\s+)?([\w.]+)")
_BY_PATH = re.compile(r"\b(?:python[\d.]*|torchrun)\s(?:[^\n;|&]*?\s)??([\w./-]+\.py)\b")
SPLITS_A_MODEL = re.compile(
    r"DataParallel|\b(data_parallel|parallel_apply|parallelize(_rebinding)?|distribute(?=\())\b"
)


def root_of_top(top: str) -> str:
    return dirname(top) if top else ABOVE


class ImportPaths:
    def __init__(self, project: Project) -> None:
        self._project, self._imports = project, project.imports
        self.absolute_imports = cache(self._absolute_imports)
        """Each absolute import of the project's files in a module, with its top."""
        self.start_roots = cache(self._start_roots)
        """The folders that Python may put on sys.path as it starts a file. Empty if it is only imported."""
        texts = [source.text for source in project.sources.values() if not isinstance(source, Module)]
        self._named_modules = {name for text in texts for name in _WITH_DASH_M.findall(text)}
        self._named_paths = {f"/{it.lstrip('./')}" for text in texts for it in _BY_PATH.findall(text)}
        self.tops: dict[Module, set[str]] = {module: set() for module in project.modules}
        """The tops through which each module is imported. Empty for a file that is only started."""
        self.installed = installed(project)
        """For each top that is installed, and so cannot rely on its neighbours, its distribution's folder."""
        self._follow(
            (path, top)
            for module in project.modules
            for statement, top in self.absolute_imports(module)
            for path in project.loaded_by(statement)
        )
        self._follow(self._tops_of_relative_starts())
        unused = [it for it in project.modules if not self.tops[it] and not self.start_roots(it)]
        by_folder = {dirname(it.path): tops for it, tops in self.tops.items() if tops}
        self._follow([(it.path, top) for it in unused for top in self._likely_tops(it, by_folder)])
        self._add_libraries()

    def _absolute_imports(self, module: Module) -> list[tuple[Import, str]]:
        found = []
        for statement in sorted(module.imports, key=lambda statement: statement.lineno):
            names = [alias.name for alias in statement.names]
            if isinstance(statement, ast.ImportFrom):
                names = [] if statement.level else [statement.module or ""]
            tops = (self._imports.root(module.path, name) for name in names)
            found += [(statement, top) for top in tops if top is not None]
        return found

    def _follow(self, seeds: Iterable[tuple[str, str]]) -> None:
        """Records each file's top, and passes it on to the files that it imports relatively."""
        project, queue = self._project, list(seeds)
        for path, top in queue:
            is_inside = not top or path == f"{top}.py" or path.startswith(f"{top}/")
            if is_inside and (module := project.module(path)) and top not in self.tops[module]:
                self.tops[module].add(top)
                queue += ((other, top) for other in self._relatives(module))

    def _relatives(self, module: Module) -> Iterator[str]:
        relative = (statement for statement in module.nodes(ast.ImportFrom) if statement.level)
        return (path for statement in relative for path in self._project.loaded_by(statement))

    def _tops_of_relative_starts(self) -> Iterator[tuple[str, str]]:
        for module in filter(self.start_roots, self._project.modules):
            yield from ((path, self.package_top(module)) for path in self._relatives(module))

    def _likely_tops(self, module: Module, by_folder: dict[str, set[str]]) -> set[str]:
        """The tops of a file that nothing imports by name, such as a plugin: those of its neighbours."""
        folder, top = dirname(module.path), self.package_top(module)
        if known := by_folder.get(folder):
            return {it if it != module.path and f"{folder}/".startswith(f"{it}/") else top for it in known}
        if top != module.path.removesuffix(".py"):
            return {top}
        roots = {root_of_top(it) for _, it in self.absolute_imports(module)}
        roots = roots or {root for it in self._project.modules for root in self.start_roots(it)}
        root = next((it for it in folders_above(module.path) if it in roots), folder)
        return {join(root, relpath(top, root or ".").split("/")[0])}

    def package_top(self, module: Module) -> str:
        """The outermost package around a file, by `__init__.py` files and its relative imports; or itself."""
        depth = max((statement.level for statement in module.nodes(ast.ImportFrom)), default=0)
        top = module.path.removesuffix(".py")
        for index, folder in enumerate(folders_above(module.path)):
            name = basename(folder)
            is_package = self._imports.is_package(folder) and name.isidentifier() and not iskeyword(name)
            if not (is_package or index < depth or (not folder and module.path == "__init__.py")):
                break
            top = folder
        return top

    def _add_libraries(self) -> None:
        """Treats a project that is one package as installed, even without a setup.py."""
        modules = [it for it in self._project.modules if not _is_auxiliary(it)]
        tops = {self.package_top(module) for module in modules}
        whole = [top for top in tops if len(tops) == 1 and self._imports.is_package(top)]
        if not all(top in self.tops[it] for top in whole for it in modules if self.tops[it]):
            whole = []
        for top in (*whole, *(top for module in modules for top in self.tops[module] if not top)):
            self.installed.setdefault(top, top)

    def _start_roots(self, module: Module) -> frozenset[str]:
        folder, package_root = dirname(module.path), root_of_top(self.package_top(module))
        if isinstance(module, Notebook):
            return frozenset([folder])
        if is_test(module) and module.path not in self._project.importers:
            return frozenset([package_root])  # as pytest does
        named = self.named_root(module)
        if named is None and not self._is_script(module):
            return frozenset()
        if has_relative_import(module):
            return frozenset([package_root if named is None else named])
        if named is None and not any(dirname(top) == folder for _, top in self.absolute_imports(module)):
            named = package_root
        return frozenset([folder, folder if named is None else named])

    def _is_script(self, module: Module) -> bool:
        if basename(module.path) == "__init__.py":
            return False
        if has_main_guard(module) or basename(module.path) == "__main__.py" or self.is_named_by_path(module):
            return True
        if module.path in self._project.importers:
            has_loop = any(isinstance(statement, ast.For | ast.While) for statement in module.tree.body)
            return has_loop and bool(SPLITS_A_MODEL.search(module.text))
        is_alone = self.package_top(module) == module.path.removesuffix(".py")
        return runs_code_at_import(module) or (is_alone and not any(map(_defines, module.tree.body)))

    def named_root(self, module: Module) -> str | None:
        """The root from which a shell script or the README starts a file with `-m`."""
        location = module.path.removesuffix(".py").removesuffix("/__main__")
        for root in folders_above(location) if self._named_modules else ():
            if relpath(location, root or ".").replace("/", ".") in self._named_modules:
                return root
        return None

    def is_named_by_path(self, module: Module) -> bool:
        return any(f"/{module.path}".endswith(path) for path in self._named_paths)

    @cached_property
    def sure_roots(self) -> set[str]:
        """The roots that the code shows. Any other is a guess: a link or PYTHONPATH may lead to the file."""
        scripts = (module for module in self._project.modules if self.start_roots(module))
        around = {folder for script in scripts for folder in folders_above(script.path)}
        changing = (module for module in self._project.modules if "sys.path" in module.text)
        texts = (
            it.value for module in changing for it in module.unordered(ast.Constant) if type(it.value) is str
        )
        words = {word for text in texts if len(text) < 200 for word in re.findall(r"[\w-]+", text)}
        added = {folder for folder in self._imports.children if basename(folder) in words}
        return {"", ABOVE, *around, *added, *map(root_of_top, self.installed)}

    def distribution(self, module: Module) -> str | None:
        """The folder of the distribution that installs a file, if one does."""
        tops = (module.path.removesuffix(".py"), *folders_above(module.path))
        return next((self.installed[top] for top in tops if top in self.installed), None)

    def modules_of(self, distribution: str) -> list[Module]:
        return [it for it in self._project.modules if self.distribution(it) == distribution]

    def changes_path(self, module: Module, statement: ast.stmt) -> bool:
        """Whether a top-level statement can change sys.path, itself or through a file that it imports."""
        loaded = self._project.loaded_by(statement) if isinstance(statement, Import) else []
        texts = (self._project.sources[path].text for path in loaded if path in self._project.sources)
        return statement in path_changes(module) or any("sys.path" in text for text in texts)


def _defines(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.FunctionDef | ast.ClassDef)


def _is_auxiliary(module: Module) -> bool:
    in_folder = module.path.split("/")[0] in ("test", "tests", "docs")
    return in_folder or isinstance(module, Notebook) or basename(module.path) in ("setup.py", "conftest.py")


def has_relative_import(module: Module) -> bool:
    """Whether a file can only be loaded as part of a package."""
    return any(it.level and parent(it) is module.tree for it in module.nodes(ast.ImportFrom))


@per_file
def path_changes(module: Module) -> dict[ast.stmt, str]:
    """The top-level statements that mention sys.path, each with its code."""
    statements = (it for it in module.tree.body if "sys.path" in module.text and not _defines(it))
    return {it: code for it in statements if "sys.path" in (code := ast.unparse(it))}


def past_path_changes(statement: ast.stmt) -> ast.stmt:
    """The last of the changes to sys.path that directly follow a statement, or the statement itself."""
    block = block_of(statement)
    following = block[block.index(statement) + 1 :]
    return [statement, *takewhile(_only_changes_path, following)][-1]


def _only_changes_path(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(map(_only_changes_path, statement.body + statement.orelse))
    return isinstance(statement, ast.Expr) and ast.unparse(statement).startswith("sys.path.")

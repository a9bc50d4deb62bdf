"""Resolves imports to the project's files.

from models import resnet    # models/resnet.py, or a name in models/__init__.py
from ..utils import save
"""

import ast
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from posixpath import basename, commonpath, dirname, join

SUPPORT_MODULE = "ddp_support"
_NEVER_LOCAL = {"torch", "numpy", SUPPORT_MODULE}


def folders_above(path: str) -> Iterator[str]:
    """The folders that hold a path, from the nearest to the project's own, which is ''."""
    while path:
        path = path.rpartition("/")[0]
        yield path


class Imports:
    """Finds modules as Python would for a script that sits in any folder above the importer.

    A location is a path without `.py` or `/__init__.py`.
    """

    def __init__(self, paths: Iterable[str], folder_name: str, on_path: Collection[str]) -> None:
        """`on_path` holds the names of folders that the code puts on sys.path."""
        self._on_path = on_path
        self._paths = set(paths)
        self._folder_name = folder_name
        self.root = cache(self._root)
        """The location of the first part of an absolute import, or None if it is not in the project."""
        self._files = {path.removesuffix(".py"): path for path in self._paths}
        self._packages = {dirname(path): path for path in self._paths if basename(path) == "__init__.py"}
        self._folders = {folder for path in self._paths for folder in folders_above(path)}
        self._roots_by_name: dict[str, list[str]] = {}
        self.children: dict[str, list[str]] = {}
        """By folder, the modules and packages in it."""
        for location in sorted({*self._files, *self._folders}):
            root, _, name = location.rpartition("/")
            self._roots_by_name.setdefault(name, []).append(root)
            self.children.setdefault(root, []).append(name)

    def is_package(self, folder: str) -> bool:
        return folder in self._packages

    def file(self, location: str) -> str | None:
        return self._packages.get(location) or self._files.get(location)

    def exists(self, location: str) -> bool:
        return location in self._folders or location in self._files

    def _root(self, importer: str, dotted: str) -> str | None:
        top, *rest = dotted.split(".")
        roots = self._roots_by_name.get(top, [])
        if top in _NEVER_LOCAL or not (roots or top == self._folder_name):
            return None
        above = [folder for folder in folders_above(importer) if folder in roots]
        candidates = [folder for folder in above if not folder or not self.is_package(folder)]
        if top not in sys.stdlib_module_names:
            # Scripts inside packages, then folders that get onto sys.path some other way, such as src/.
            elsewhere = [folder for folder in roots if self._may_be_on_path(folder, top, above)]
            candidates += above + sorted(elsewhere, key=lambda folder: -len(commonpath([folder, importer])))
        locations = [join(folder, top) for folder in candidates if join(folder, f"{top}.py") != importer]
        if top == self._folder_name and self.is_package(""):
            locations.append("")
        for location in locations:
            if self.file(join(location, *rest)):
                return location
        namespaces = (location for location in locations if self.exists(join(location, *rest)))
        return None if top in sys.stdlib_module_names else next(namespaces, None)

    def _may_be_on_path(self, folder: str, top: str, above: list[str]) -> bool:
        """Whether `import top` may find `folder/top`.

        With model/ beside the importer, `import model` means that folder and not model/model.py.
        """
        is_in_sight = any(f"{folder}/".startswith(join(it, top, "")) for it in above)
        return basename(folder) in self._on_path or not (self.is_package(folder) or is_in_sight)

    def absolute(self, importer: str, dotted: str) -> str | None:
        root = self.root(importer, dotted)
        return None if root is None else join(root, *dotted.split(".")[1:])

    def origin(self, importer: str, statement: ast.ImportFrom) -> str | None:
        """The location that `from ... import` reads from."""
        if not statement.level:
            return self.absolute(importer, statement.module or "")
        folders = list(folders_above(importer))
        if statement.level > len(folders):
            return None
        location = join(
            folders[statement.level - 1], *(statement.module.split(".") if statement.module else ())
        )
        return location if self.exists(location) else None

    def locations(self, importer: str, statement: ast.Import | ast.ImportFrom) -> list[str]:
        """Every location that an import may load. A package on sys.path may hide the nearest match."""
        if isinstance(statement, ast.Import):
            names = [alias.name for alias in statement.names]
            return [location for name in names for location in self._candidates(importer, name)]
        if statement.level:
            origins = [origin] if (origin := self.origin(importer, statement)) is not None else []
        else:
            origins = self._candidates(importer, statement.module or "")
        return [*origins, *(join(origin, alias.name) for origin in origins for alias in statement.names)]

    def _candidates(self, importer: str, dotted: str) -> list[str]:
        if (nearest := self.absolute(importer, dotted)) is None:
            return []
        parts = dotted.split(".")
        added = (
            folder for folder in self._roots_by_name.get(parts[0], ()) if basename(folder) in self._on_path
        )
        return [nearest, *(join(folder, *parts) for folder in added if self.is_package(folder))]

"""Which file an import names."""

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
        path = dirname(path)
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
        self._folders = {folder for path in self._paths for folder in folders_above(path)}
        self._roots_by_name: dict[str, list[str]] = {}
        for location in sorted({path.removesuffix(".py") for path in self._paths} | self._folders):
            root, _, name = location.rpartition("/")
            self._roots_by_name.setdefault(name, []).append(root)

    def is_package(self, folder: str) -> bool:
        return join(folder, "__init__.py") in self._paths

    def file(self, location: str) -> str | None:
        return next((p for p in (join(location, "__init__.py"), f"{location}.py") if p in self._paths), None)

    def exists(self, location: str) -> bool:
        return location in self._folders or f"{location}.py" in self._paths

    def _root(self, importer: str, dotted: str) -> str | None:
        top, *rest = dotted.split(".")
        if top in _NEVER_LOCAL:
            return None
        roots = self._roots_by_name.get(top, [])
        above = [folder for folder in folders_above(importer) if folder in roots]
        candidates = [folder for folder in above if not folder or not self.is_package(folder)]
        if top not in sys.stdlib_module_names:
            # Scripts inside packages, then folders that get onto sys.path some other way, such as src/.
            elsewhere = [
                folder for folder in roots if not self.is_package(folder) or basename(folder) in self._on_path
            ]
            candidates += above + sorted(elsewhere, key=lambda folder: -len(commonpath([folder, importer])))
        locations = [join(folder, top) for folder in candidates if join(folder, f"{top}.py") != importer]
        if top == self._folder_name and self.is_package(""):
            locations.append("")
        for location in locations:
            if self.file(join(location, *rest)):
                return location
        namespaces = (location for location in locations if self.exists(join(location, *rest)))
        return None if top in sys.stdlib_module_names else next(namespaces, None)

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

"""Infers what an imported name stands for.

from torch.nn import DataParallel as DP
from models import *
"""

from __future__ import annotations

import ast
from functools import cache
from posixpath import join
from typing import TYPE_CHECKING

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.values import ANYTHING, NOTHING, External, Namespace, Values, one
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.imports import SUPPORT_MODULE
from codemods.analysis.source.syntax import module_of, parent

if TYPE_CHECKING:
    from codemods.analysis.inference.project import Project


class Exports:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._stars = cache(self._find_stars)
        self._offered = cache(self._find_offered)

    def imported(self, alias: ast.alias) -> Values:
        """What one name of an import statement stands for."""
        statement, path, imports = parent(alias), module_of(alias).path, self._project.imports
        dotted = f"{getattr(statement, 'module', None) or ''}.{alias.name}".split(".")
        if SUPPORT_MODULE in dotted:
            return one(External(".".join(dotted[dotted.index(SUPPORT_MODULE) :])))
        if isinstance(statement, ast.ImportFrom):
            if (origin := imports.origin(path, statement)) is not None:
                return self.exported(origin, alias.name) or ANYTHING
            return ANYTHING if statement.level else one(External(torch_api.canonical(".".join(dotted))))
        location = imports.absolute(path, alias.name) if alias.asname else imports.root(path, alias.name)
        external = External(alias.name if alias.asname else scopes.bound_name(alias))
        return one(external if location is None else Namespace(location))

    def exported(self, location: str, name: str, seen: set[Module] | None = None) -> Values:
        """What `from location import name` gives."""
        imports, found = self._project.imports, NOTHING
        if module := self._project.module_at(location):
            bindings = scopes.bindings_by_scope(module, name).get(module.tree)
            found = (
                self._project.inference.union(bindings)
                if bindings
                else self.starred(module, name, seen or set())
            )
        if imports.exists(submodule := join(location, name)) and all(isinstance(v, External) for v in found):
            return one(Namespace(submodule))
        return found

    def starred(self, module: Module, name: str, seen: set[Module]) -> Values:
        """What a module's star imports give for a name. For an external package, that is a guess."""
        if module in seen:
            return NOTHING
        seen.add(module)
        guesses = NOTHING
        for statement, origin in self._stars(module):
            if origin is None:
                guesses |= {External(torch_api.canonical(f"{statement.module}.{name}"))}
                continue
            offered = self._offered(origin)
            if (offered is None or name in offered) and (found := self.exported(origin, name, seen)):
                return found
        return guesses

    def _find_stars(self, module: Module) -> list[tuple[ast.ImportFrom, str | None]]:
        """A file's star imports with their origins, the last first."""
        return [(node, self._project.imports.origin(module.path, node)) for node in module.star_imports[::-1]]

    def _find_offered(self, location: str) -> set[str] | None:
        """The names that a star import may give, or None for any. It spares a search of every file."""
        names: set[str] = set()
        starts: list[str | None] = [location]
        for current in reachable(starts, self._star_origins):
            if current is None:
                return None
            names.update(self._project.imports.children.get(current, ()))
            if module := self._project.module_at(current):
                names |= scopes.may_bind(module)
        return names

    def _star_origins(self, location: str | None) -> list[str | None]:
        module = self._project.module_at(location)
        return [origin for _, origin in self._stars(module)] if module else []

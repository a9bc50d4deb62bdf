"""Writes a dotted name with the imports that a file has, and adds an import if none fits."""

import ast
import re
from collections.abc import Mapping

from codemods.analysis.inference.project import Project
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    function_of,
    inside,
    module_of,
    parent,
    root_of,
    start,
    statement_of,
)
from codemods.editing.edits import Code, Insert, Part
from codemods.rules.legacy.libraries.import_lines import MODULES

_PIECES = re.compile(r"(\{\w+\}|(?<![\w.)}])[A-Za-z_][\w.]*(?![\w.=]))")
_USUAL_ALIASES = {"matplotlib.pyplot": "plt", "numpy": "np"}
_LOAD_THEIR_SUBMODULES = ("numpy", "torch", "torchvision")


class Unspellable(Exception):
    """The name cannot be written here, for instance because the file uses it for something else."""


class Spelling:
    """Spells names for new code at `place`.

    `imports` collects the imports to add, and `used` those reused.
    """

    def __init__(self, project: Project, place: ast.AST) -> None:
        self._project, self._place, self._module = project, place, module_of(place)
        early = (it for it in self._module.nodes(ast.alias) if start(it) < start(place))
        self._aliases = [
            *(it for it in early if parent(parent(it)) is self._module.tree),
            *imports_behind(place)[:1],
        ]
        self.imports: list[Insert] = []
        self.used: set[ast.alias] = set()

    def code(self, template: str, arguments: Mapping[str, ast.expr]) -> Code:
        """Fills a template: names are spelled for this file, and `{name}` becomes that argument."""
        parts: list[Part] = []
        for number, piece in enumerate(_PIECES.split(template)):
            is_name = number % 2 and piece[0] != "{"
            parts.append(self.name(piece) if is_name else arguments[piece[1:-1]] if number % 2 else piece)
        return tuple(parts)

    def name(self, dotted: str) -> str:
        """The shortest way to write a dotted name, such as `np.inf` for `numpy.inf`."""
        top = dotted.partition(".")[0]
        if top == dotted and top not in MODULES:
            if self._meanings(top):
                raise Unspellable(top)
            return top
        package = dotted.rpartition(".")[0] or dotted
        is_loaded = top in _LOAD_THEIR_SUBMODULES or any(it.name == package for it in self._aliases)
        is_loaded |= any(old.rpartition(".")[0] == package for old in self._project.names(self._place))
        spellings = {}
        for alias in self._aliases:
            name, origin = scopes.bound_name(alias), _origin(alias)
            reaches = f"{dotted}.".startswith(f"{origin}.") and (is_loaded or len(origin) >= len(package))
            if reaches and self._meanings(name) == {origin} and self._project.names(alias):
                spellings[name + dotted.removeprefix(origin)] = alias
        if spellings:
            shortest = min(spellings, key=len)
            self.used.add(spellings[shortest])
            return shortest
        if self._meanings(top) - {top} or self._project.imports.root(self._module.path, top) is not None:
            raise Unspellable(top)
        function = function_of(self._aliases[-1] if self._aliases else self._place)
        if (
            function
            and any(function_of(read) is function for read in self._module.names.get(top, ()))
            and function not in scopes.bindings_by_scope(self._module, top)
        ):
            raise Unspellable(top)  # an import here would make the name local to the function
        if (usual := _USUAL_ALIASES.get(package)) and usual not in self._module.identifiers:
            self._add_import(f"import {package} as {usual}")
            return usual + dotted.removeprefix(package)
        self._add_import(f"import {top if top in _LOAD_THEIR_SUBMODULES else package}")
        return dotted

    def _add_import(self, statement: str) -> None:
        if self._aliases:
            self.imports.append(Insert(statement_of(self._aliases[-1]), (statement,), after=True))
        else:
            self.imports.append(Insert(statement_of(self._place), (statement,)))

    def _meanings(self, name: str) -> set[str]:
        """The dotted names that a variable is bound to at `place`.

        A binding that is not an import gives ''.
        """
        owners = scopes.bindings_by_scope(self._module, name)
        visible = (it for scope in owners if inside(self._place, scope) for it in owners[scope])
        return {_origin(it) if isinstance(it, ast.alias) else "" for it in visible}


def imports_behind(node: ast.AST) -> list[ast.alias]:
    """The imports that can have bound `np` in an expression such as `np.random.rand`."""
    root = root_of(node)
    bindings = scopes.bindings(root) if isinstance(root, ast.Name) else []
    return [it for it in bindings if isinstance(it, ast.alias)]


def _origin(alias: ast.alias) -> str:
    statement = parent(alias)
    if isinstance(statement, ast.ImportFrom):
        return f"{'.' * statement.level}{statement.module}.{alias.name}"
    return alias.name if alias.asname else scopes.bound_name(alias)

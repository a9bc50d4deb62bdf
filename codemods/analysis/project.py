"""The index of one project. Everything in it is computed on first use."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from posixpath import basename, join
from typing import TypeVar, cast

from codemods.analysis.calls import Calls
from codemods.analysis.classes import Classes
from codemods.analysis.containers import Containers
from codemods.analysis.exports import Exports
from codemods.analysis.imports import SUPPORT_MODULE, Imports, folders_above
from codemods.analysis.inference import Inference
from codemods.analysis.members import Members
from codemods.analysis.source import Module, Source
from codemods.analysis.syntax import call_of, is_load, start
from codemods.analysis.values import External, Values
from codemods.options import SHELL_SUFFIXES, Options

SUPPORT_FILE = f"{SUPPORT_MODULE}.py"
_PATH_CHANGE = re.compile(r"sys\.path\.(?:append|insert)(.*)")
Fact = TypeVar("Fact")


class Project:
    def __init__(self, sources: Mapping[str, Source], unreadable: frozenset[str], options: Options) -> None:
        self.sources = sources
        self.unreadable = unreadable
        """The paths of the files that could not be parsed. Imports still resolve to them."""
        self.options = options
        own = [source for path, source in sorted(sources.items()) if basename(path) != SUPPORT_FILE]
        self.modules = [source for source in own if isinstance(source, Module)]
        """The Python files and notebooks, without the support file."""
        self.shell_scripts = [source for source in own if source.path.endswith(SHELL_SUFFIXES)]
        paths = [*(module.path for module in self.modules), *unreadable]
        lines = (line for module in self.modules for line in _PATH_CHANGE.findall(module.text))
        on_path = {word for line in lines for word in re.findall(r"[\w-]+", line)}
        self.imports = Imports((path for path in paths if path.endswith(".py")), options.folder_name, on_path)
        self.inference = Inference(self)
        self.exports = Exports(self)
        self.members = Members(self)
        self.containers = Containers(self)
        self.classes = Classes(self)
        self.calls = Calls(self)
        self._facts: dict[object, object] = {}

    def module(self, path: str) -> Module | None:
        source = self.sources.get(path)
        return source if isinstance(source, Module) else None

    @cached_property
    def _modules_by_name(self) -> dict[str, list[Module]]:
        found: dict[str, list[Module]] = {}
        for module in self.modules:
            imported = (alias.name.rpartition(".")[2] for alias in module.nodes(ast.alias))
            for name in {*module.names, *module.attributes, *imported}:
                found.setdefault(name, []).append(module)
        return found

    def mentioning(self, name: str) -> list[Module]:
        """The modules in which this identifier is used or imported."""
        return self._modules_by_name.get(name, [])

    def attributes(self, *names: str) -> Iterator[ast.Attribute]:
        """Every `something.name` in the project."""
        for name in names:
            for module in self.mentioning(name):
                yield from sorted(module.attributes.get(name, ()), key=start)

    def infer(self, node: ast.AST) -> Values:
        """What an expression can hold, or what an assignment target is given."""
        return self.inference.of(node)

    def names(self, node: ast.AST) -> set[str]:
        """The external things that an expression can stand for, such as `torch.nn.DataParallel`."""
        return {value.name for value in self.infer(node) if isinstance(value, External)}

    def references_to(self, *names: str) -> Iterator[ast.expr]:
        """Every expression that names one of these external things, under any import alias."""
        for last in sorted({name.rpartition(".")[2] for name in names}):
            for module in self.mentioning(last):
                spellings = {last, *(alias.asname for alias in module.nodes(ast.alias) if alias.name == last)}
                found: list[ast.Name | ast.Attribute] = list(module.attributes.get(last, ()))
                found += [node for name in spellings if name for node in module.names.get(name, ())]
                yield from (n for n in sorted(found, key=start) if is_load(n) and self.names(n) & {*names})

    def calls_to(self, *names: str) -> Iterator[ast.Call]:
        return (call for node in self.references_to(*names) if (call := call_of(node)))

    def imported_by(self, module: Module) -> list[str]:
        """The paths of the project's files that the imports of a module run, unreadable ones included."""
        locations = [
            self.imports.absolute(module.path, alias.name)
            for node in module.nodes(ast.Import)
            for alias in node.names
        ]
        for statement in module.nodes(ast.ImportFrom):
            if (origin := self.imports.origin(module.path, statement)) is not None:
                locations += [origin, *(join(origin, alias.name) for alias in statement.names)]
        own = set(folders_above(module.path))
        packages = [
            folder
            for location in locations
            if location
            for folder in folders_above(location)
            if folder and folder not in own
        ]
        files = (self.imports.file(location) for location in [*packages, *locations] if location is not None)
        return list(dict.fromkeys(path for path in files if path and path != module.path))

    def fact(self, compute: "Callable[[Project], Fact]") -> Fact:
        """The result of an analysis that several rules share, computed once per index."""
        if compute not in self._facts:
            self._facts[compute] = compute(self)
        return cast(Fact, self._facts[compute])

"""The index of one project. Everything in it is computed on first use."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property
from posixpath import basename
from typing import TypeVar, cast

from codemods.analysis.inference.calls import Calls
from codemods.analysis.inference.classes import Classes
from codemods.analysis.inference.containers import Containers
from codemods.analysis.inference.exports import Exports
from codemods.analysis.inference.expressions import Inference
from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.members import Members
from codemods.analysis.inference.values import External
from codemods.analysis.source.files import Module, Source, per_file
from codemods.analysis.source.imports import SUPPORT_MODULE, Imports, folders_above
from codemods.analysis.source.syntax import call_of, module_of, start, text
from codemods.options import SHELL_SUFFIXES, Options

SUPPORT_FILE = f"{SUPPORT_MODULE}.py"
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
        self.support_files = [source for path, source in sources.items() if basename(path) == SUPPORT_FILE]
        self.shell_scripts = [source for source in own if source.path.endswith(SHELL_SUFFIXES)]
        paths = [*(module.path for module in self.modules), *unreadable]
        on_path = {word for module in self.modules for word in _put_on_path(module)}
        self.imports = Imports((path for path in paths if path.endswith(".py")), options.folder_name, on_path)
        self.exports = Exports(self)
        self.inference = Inference(self)
        self.infer = self.inference.of
        """What an expression can hold, or what an assignment target is given."""
        self.members = Members(self)
        self.containers = Containers(self)
        self.classes = Classes(self)
        self.calls = Calls(self)
        self.imported_by = cache(self._imported_by)
        """The paths of the project's files that the imports of a module run, unreadable ones included."""
        self._facts: dict[object, object] = {}

    def module(self, path: str) -> Module | None:
        source = self.sources.get(path)
        return source if isinstance(source, Module) else None

    def module_at(self, location: str | None) -> Module | None:
        """The file, or the package's `__init__.py`, that an import of a location runs."""
        return None if location is None else self.module(self.imports.file(location) or "")

    @cached_property
    def _modules_by_name(self) -> dict[str, list[Module]]:
        found: dict[str, list[Module]] = defaultdict(list)
        for module in self.modules:
            for name in module.identifiers:
                found[name].append(module)
        return found

    def mentioning(self, name: str) -> list[Module]:
        """The modules in which this identifier is used or imported."""
        return self._modules_by_name.get(name, [])

    def attributes(self, *names: str) -> Iterator[ast.Attribute]:
        """Every `something.name` in the project."""
        for name in names:
            for module in self.mentioning(name):
                yield from sorted(module.attributes.get(name, ()), key=start)

    def names(self, node: ast.AST) -> set[str]:
        """The external things that an expression can stand for, such as `torch.nn.DataParallel`."""
        return {value.name for value in self.infer(node) if isinstance(value, External)}

    def references_to(self, *names: str) -> Iterator[ast.expr]:
        """Every expression that names one of these external things, under any import alias."""
        for last in _last_names(frozenset(names)):
            for module in self.mentioning(last):
                reads = sorted(module.reads(last), key=start)
                yield from (node for node in reads if not self.names(node).isdisjoint(names))

    def calls_to(self, *names: str) -> Iterator[ast.Call]:
        return (call for node in self.references_to(*names) if (call := call_of(node)))

    def calls_in(self, module: Module, names: frozenset[str]) -> list[ast.Call]:
        """One file's calls to these external functions."""
        if module.identifiers.isdisjoint(last := _last_names(names)):
            return []
        return [call for call in module.calls(*last) if self.names(call.func) & names]

    def loaded_by(self, statement: ast.Import | ast.ImportFrom) -> list[str]:
        """The paths of the project's files that one import runs."""
        return self._files(module_of(statement), [statement])

    def _imported_by(self, module: Module) -> list[str]:
        return self._files(module, module.imports)

    def _files(self, module: Module, statements: list[ast.Import | ast.ImportFrom]) -> list[str]:
        locations = [
            location
            for statement in statements
            for location in self.imports.locations(module.path, statement)
        ]
        own = set(folders_above(module.path))
        above = (folder for location in locations for folder in folders_above(location))
        files = map(
            self.imports.file, [*(folder for folder in above if folder and folder not in own), *locations]
        )
        return list(dict.fromkeys(path for path in files if path and path != module.path))

    @cached_property
    def importers(self) -> dict[str, list[Module]]:
        """By path, the modules that import a file. A file that none imports is not listed."""
        found: dict[str, list[Module]] = {}
        for module in self.modules:
            for path in self.imported_by(module):
                found.setdefault(path, []).append(module)
        return found

    def loaded_from(self, modules: Iterable[Module | None]) -> list[Module]:
        """These modules, and all that their imports run."""
        starts = filter(None, modules)
        return list(reachable(starts, lambda it: filter(None, map(self.module, self.imported_by(it)))))

    def loaders_of(self, modules: Iterable[Module]) -> list[Module]:
        """These modules, and all whose imports run one of them."""
        return list(reachable(modules, lambda it: self.importers.get(it.path, ())))

    def fact(self, compute: "Callable[[Project], Fact]") -> Fact:
        """The result of an analysis that several rules share, computed once per index."""
        if compute not in self._facts:
            self._facts[compute] = compute(self)
        return cast(Fact, self._facts[compute])


@cache
def _last_names(names: frozenset[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


@per_file
def _put_on_path(module: Module) -> list[str]:
    """The words in a file's calls of `sys.path.append` and `insert`. They include the folders' names."""
    calls = module.calls("append", "insert") if "sys.path" in module.text else []
    return [
        word for call in calls if "sys.path" in text(call.func) for word in re.findall(r"[\w-]+", text(call))
    ]


def is_earlier_support(source: Source) -> bool:
    """Whether a support file is from before release 0.4, whose `setup()` hides the other GPUs."""
    return "def setup(" in source.text and "set_device(" not in source.text

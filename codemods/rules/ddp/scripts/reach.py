"""Which code a script can run. It errs towards too much, since code left out would run on every rank."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from posixpath import basename, dirname, join
from typing import Any

from codemods.analysis.inference.packaging import PACKAGING_FILES
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.inference.values import Class, Function, Namespace, Plain
from codemods.analysis.source import scopes
from codemods.analysis.source.file_kinds import is_test, runs_code_at_import
from codemods.analysis.source.files import Module
from codemods.analysis.source.imports import folders_above
from codemods.analysis.source.syntax import (
    Def,
    argument,
    function_of,
    has_main_guard,
    is_load,
    is_main_guard,
    last_name,
    module_of,
    parent,
    text,
)

_BY_CONFIG = words("hydra.utils.instantiate hydra.utils.call hydra.utils.get_class hydra.utils.get_method")
Definition = Def | ast.ClassDef
_INERT_DECORATORS = words("no_grad inference_mode dataclass contextmanager lru_cache cache script")


def unit_of(node: ast.AST) -> ast.AST:
    """The outermost function or class that holds a node; else its main guard; else its file."""
    definition = guard = None
    outer: Any = function_of(node) or node
    while outer is not None:
        if isinstance(outer, Definition):
            definition = outer
        elif definition is None and is_main_guard(outer):
            guard = outer
        outer = outer.parent
    return definition or guard or module_of(node).tree


class UsageGraph:
    """Which definitions each file imports and mentions. Shared by all the scripts of a project."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self._users: dict[ast.AST, list[ast.AST]] = {}
        self._reflected: dict[Module, list[tuple[ast.AST, Module]]] = {}
        self._dynamic: dict[Module, list[tuple[ast.AST, Module]]] = {}

    def dynamic_imports(self, module: Module) -> list[tuple[ast.AST, Module]]:
        """What a file can load by a name that it computes, as registries of models and datasets do."""
        if module not in self._dynamic:
            found = self._dynamic[module] = []
            for call in module.calls("import_module", "__import__"):
                name = argument(call, 0, "name")
                values = self.project.infer(name) if name else ()
                patterns = {value.text if isinstance(value, Plain) else "{}" for value in values}
                found += [(call, loaded) for each in sorted(patterns) for loaded in self._matching(each)]
        return self._dynamic[module]

    def _matching(self, pattern: str) -> Iterator[Module]:
        known = pattern.partition("{}")[0].partition("%")[0]
        start = "/" + known.lstrip(".").replace(".", "/")
        for module in self.project.modules:
            path = "/" + module.path.removesuffix("/__init__.py").removesuffix(".py")
            if known == pattern:
                if known and path.endswith(start):
                    yield module
            elif module.path.endswith(".py") and (start in path if start != "/" else self._is_plugin(module)):
                yield module

    def _targets(self, caller: Module) -> Iterator[Module]:
        """The files that Hydra's settings may name: not other scripts, nor another distribution's."""
        roots = {dirname(path) for path in self.project.sources if basename(path) in PACKAGING_FILES}

        def root_of(module: Module) -> str:
            return max(roots.intersection(folders_above(module.path)), key=len, default="")

        for module in self.project.modules:
            is_script = has_main_guard(module) and (
                "hydra.main" in module.text or not module.nodes(ast.ClassDef)
            )
            is_library = module.path.endswith(".py") and not (
                is_script or runs_code_at_import(module) or is_test(module)
            )
            if module is caller or (is_library and root_of(module) == root_of(caller)):
                yield module

    def _is_plugin(self, module: Module) -> bool:
        """Whether a file seems to be there for an import by name: only its own package imports it."""
        importers = self.project.importers.get(module.path, ())
        if any(
            dirname(other.path) != dirname(module.path) or not dirname(module.path) for other in importers
        ):
            return False
        in_package = self.project.imports.is_package(dirname(module.path))
        if not in_package and any(
            has_main_guard(it) and it.path not in self.project.importers for it in importers
        ):
            return False  # part of another program, which is started in that folder
        is_script = runs_code_at_import(module) or (has_main_guard(module) and not in_package)
        return not is_script and not is_test(module) and bool(module.nodes(ast.ClassDef))

    def reflected(self, module: Module) -> list[tuple[ast.AST, Module]]:
        """Where a file looks up definitions by name, as in `getattr(models, name)`, and in which file."""
        if module not in self._reflected:
            own: list[ast.AST] = [c for c in module.calls("eval", "globals") if type(c.func) is ast.Name]
            own += module.calls("Fire")
            own += [node for node in module.attributes.get("modules", ()) if last_name(node.value) == "sys"]
            found = self._reflected[module] = [
                *self.dynamic_imports(module),
                *((node, module) for node in own),
            ]
            found += [(node, target) for node in own for target in self._named_in(node)]
            # A `_target_` in Hydra's settings may name any class or function of the project.
            for call in self.project.calls_in(module, _BY_CONFIG) if "hydra" in module.text else ():
                found += [(call, it) for it in self._targets(module)]
            holders = [node.value for node in module.attributes.get("__dict__", ())]
            for call in module.calls("getattr", "vars", "getmembers"):
                holders += call.args[:1]
            for holder in holders:
                for value in self.project.infer(holder) if last_name(holder) != "self" else ():
                    if isinstance(value, Namespace) and (target := self.project.module_at(value.location)):
                        found.append((holder, target))
        return self._reflected[module]

    def _named_in(self, lookup: ast.AST) -> Iterator[Module]:
        """The files that a lookup spells out, as `eval("data.sets." + name)` does."""
        project, module = self.project, module_of(lookup)
        for dotted in re.findall(r"[\w.]+", text(lookup)):
            first, *rest = dotted.split(".")
            aliases = (alias for alias in module.nodes(ast.alias) if scopes.bound_name(alias) == first)
            for value in project.inference.union(aliases):
                locations = (
                    accumulate(rest, join, initial=value.location) if isinstance(value, Namespace) else ()
                )
                yield from filter(None, map(project.module_at, locations))

    def exposed(self, module: Module, seen: set[Module]) -> Iterator[ast.AST]:
        """The definitions that are attributes of a module."""
        if module in seen:
            return
        seen.add(module)
        yield from (node for node in module.tree.body if isinstance(node, Definition))
        for statement in module.nodes(ast.ImportFrom):
            if source := self.project.module_at(self.project.imports.origin(module.path, statement)):
                if statement.names[0].name == "*":
                    yield from self.exposed(source, seen)
                else:
                    values = self.project.inference.union(statement.names)
                    yield from (value.node for value in values if isinstance(value, Class | Function))

    def users(self, unit: ast.AST) -> list[ast.AST]:
        """The units that mention a function or class. A decorator may register it, so its file counts."""
        if unit not in self._users:
            found: list[ast.AST] = []
            if isinstance(unit, Definition):
                names = (last_name(getattr(node, "func", node)) for node in unit.decorator_list)
                if any(name not in _INERT_DECORATORS for name in names):
                    found.append(unit_of(parent(unit)))
                found += map(unit_of, self._mentions(unit))
            self._users[unit] = list(dict.fromkeys(found))
        return self._users[unit]

    @cached_property
    def _renamings(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for module in self.project.modules:
            for name, spellings in module.renamed.items():
                found.setdefault(name, set()).update(spellings)
        return found

    def _mentions(self, unit: Definition) -> Iterator[ast.AST]:
        names = [unit.name]
        for name in names:
            names += sorted(self._renamings.get(name, set()).difference(names))
            for module in self.project.mentioning(name):
                yield from (n for n in module.names.get(name, ()) if is_load(n) and self._can_be(n, unit))
                for access in module.attributes.get(name, ()):
                    root: ast.AST = access
                    while isinstance(root, ast.Attribute):
                        root = root.value
                    if isinstance(root, ast.Name) and self._is_imported(root) and self._can_be(access, unit):
                        yield access

    def _is_imported(self, name: ast.Name) -> bool:
        owners = scopes.bindings_by_scope(module_of(name), name.id)
        return not owners or any(isinstance(node, ast.alias) for group in owners.values() for node in group)

    def _can_be(self, node: ast.Name | ast.Attribute, unit: Definition) -> bool:
        if isinstance(node, ast.Name) and not self._is_imported(node):
            return module_of(node) is module_of(unit)
        return any(
            getattr(value, "node", unit) is unit
            and not getattr(value, "name", "").startswith(("torch.", "ddp_support."))
            for value in self.project.infer(node)
        )


class Reach:
    """What one script can run, starting from its top level and from `functions`."""

    def __init__(self, graph: UsageGraph, script: Module, functions: list[Def]) -> None:
        self._graph = graph
        self.modules: list[Module] = []
        self.unreadable: list[tuple[Module, str]] = []
        """Each import of a file that does not parse, with the file that imports it."""
        self._loaded: set[Module] = set()
        self._roots: set[ast.AST] = {*functions, *filter(is_main_guard, script.nodes(ast.If))}
        self._known: dict[ast.AST, bool] = {}
        self._load(script)
        exposed: set[Module] = set()
        while fresh := [
            target
            for module in self.modules
            for lookup, target in graph.reflected(module)
            if target not in exposed and lookup in self
        ]:
            for target in fresh:
                self._load(target)
                self._roots.update(graph.exposed(target, exposed))
            self._known.clear()

    def _load(self, first: Module) -> None:
        project, queue = self._graph.project, [first]
        for module in queue:
            if module not in self._loaded:
                self._loaded.add(module)
                self.modules.append(module)
                self._roots.add(module.tree)
                paths = project.imported_by(module)
                self.unreadable += [(module, path) for path in paths if path in project.unreadable]
                queue += filter(None, map(project.module, paths))

    def may_look_up(self, definition: ast.AST) -> bool:
        """Whether a function or class may be used without being named: as a command, or through `getattr`."""
        return definition in self._roots

    def __contains__(self, node: ast.AST) -> bool:
        if module_of(node) not in self._loaded:
            return False
        unit = unit_of(node)
        if unit not in self._known:
            self._known[unit] = self._is_used(unit)
        return self._known[unit]

    def _is_used(self, unit: ast.AST) -> bool:
        queue, seen = [unit], {unit}
        for current in queue:
            if current in self._roots or self._known.get(current):
                return True
            if current not in self._known:
                users = (user for user in self._graph.users(current) if user not in seen)
                queue += (fresh := [user for user in users if module_of(user) in self._loaded])
                seen.update(fresh)
        self._known.update(dict.fromkeys(queue, False))
        return False

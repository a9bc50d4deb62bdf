"""The call graph: which functions a call can run, and what each parameter is passed.

net(x)                # runs `Net.forward`, also through DataParallel
Trainer(net, lr=0.1)  # runs `Trainer.__init__`
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from functools import cache, cached_property
from typing import TYPE_CHECKING

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import class_around, class_of, is_constructor, own_attribute
from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.values import (
    UNKNOWN,
    Class,
    External,
    Function,
    Instance,
    Made,
    Unknown,
    Value,
)
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Callable,
    Def,
    argument,
    arguments,
    call_of,
    decorated,
    function_of,
    is_spread,
    last_name,
    parent,
    returned,
    within,
)

if TYPE_CHECKING:
    from codemods.analysis.inference.project import Project

_MAX_CALLERS = 40


class Calls:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._callers: dict[ast.AST, list[tuple[ast.Call, bool]]] = {}
        self._calls_named = cache(lambda name: list(filter(None, map(call_of, self.mentions(name)))))
        self._properties = cache(self._find_properties)
        self._searching: set[ast.AST] = set()
        self._passed: dict[ast.arg, tuple[list[ast.expr], bool]] = {}
        self._called: dict[ast.AST, list[Callable]] = {}

    def targets(self, call: ast.Call) -> list[Function]:
        """The project's functions that a call can run: `__init__` for a class, `forward` for a module."""
        return [target for value in self._project.infer(call.func) for target in self._functions(value)]

    def results(self, call: ast.Call) -> list[ast.expr]:
        """The expressions that the `targets` of a call return."""
        return [result for target in self.targets(call) for result in returned(target.node)]

    def functions(self, node: ast.expr | None) -> list[Callable]:
        """The project's functions that a callback such as a hook can run, also through `partial`."""
        callees = self._callees(node) if node else ()
        return [target.node for callee in callees for target in self._functions(callee)]

    def _callees(self, node: ast.expr) -> Iterable[Value]:
        """What an expression holds, and what each `functools.partial` among that holds."""

        def inner(value: Value) -> Iterable[Value]:
            if isinstance(value, Made) and value.name == "functools.partial":
                return self._project.inference.union(value.call.args[:1])
            return ()

        return reachable(self._project.infer(node), inner)

    def _functions(self, callee: Value) -> list[Function]:
        classes = self._project.classes
        match callee:
            case Function():
                return [callee]
            case Unknown() | External():
                return []
            case Class(cls):
                return [Function(method, bound=True) for method in classes.methods(cls, "__init__")]
            case _ if classes.is_wrapper(callee):
                wrapped = self._project.members.of(callee, "module")
                return [
                    f for value in wrapped if not classes.is_wrapper(value) for f in self._functions(value)
                ]
            case Instance(cls):
                return [Function(method, bound=True) for method in classes.call_methods(cls)]
        return []

    def mentions(self, name: str) -> list[ast.expr]:
        """Every read of a name in the project, also under its import aliases."""
        return [node for module in self._project.mentioning(name) for node in module.reads(name)]

    def callers(self, function: Callable) -> list[tuple[ast.Call, bool]]:
        """The calls of a function, each with whether `self` is passed implicitly."""
        if function not in self._callers:
            found = self._callers[function] = []
            self._searching.add(function)
            for call in self._candidates(function):
                for callee in self._project.inference.in_isolation(call.func):
                    for target in self._functions(callee):
                        if target.node is function and (call, target.bound) not in found[-2:]:
                            found.append((call, target.bound))
            self._searching.discard(function)
        return self._callers[function]

    def calls_of(self, function: Callable | None) -> list[ast.Call]:
        """The calls among the `callers`. Empty for None, which `function_of` gives at a file's top level."""
        return [call for call, _ in self.callers(function)] if function else []

    def constructions(self, cls: ast.ClassDef) -> list[ast.Call]:
        """The calls that run the `__init__` of a class."""
        constructors = self._project.classes.methods(cls, "__init__")
        return [call for method in constructors for call in self.calls_of(method)]

    def knows_callers(self, function: Callable) -> bool:
        return function in self._callers

    def _candidates(self, function: Callable) -> list[ast.Call]:
        """The calls that may run a function, going by names alone."""
        if isinstance(function, ast.Lambda):
            return []
        if is_constructor(function) and (cls := class_of(function)):
            classes = self._project.classes
            subclasses = classes.descendants(cls)
            names = {
                subclass.name
                for subclass in (cls, *subclasses)
                if function in classes.methods(subclass, "__init__")
            }
            mentions = [node for name in sorted(names) for node in self.mentions(name)]
            mentions += [
                node
                for subclass in subclasses
                for node in within(subclass, ast.Attribute)
                if node.attr == "__init__"
            ]
        elif function.name == "forward" and (cls := class_of(function)):
            is_applied = self._project.classes.is_autograd_function(cls)
            members = map(parent, self.mentions(cls.name)) if is_applied else ()
            mentions = [node for node in members if isinstance(node, ast.Attribute)]
        else:
            return self._calls_named(function.name)
        return [call for node in mentions if (call := call_of(node))]

    def passed_to(self, parameter: ast.arg) -> tuple[list[ast.expr], bool]:
        """The expressions that a parameter receives, and whether these are all that the project passes."""
        if known := self._passed.get(parameter):
            return known
        function = function_of(parameter)
        assert function is not None
        if parameter in (function.args.vararg, function.args.kwarg):
            return [], False
        callers, default = self.callers(function), scopes.default_of(parameter)
        passed, complete = [], 0 < len(callers) <= _MAX_CALLERS
        for call, bound in callers[:_MAX_CALLERS]:
            given = scopes.argument_for(call, parameter, bound)
            complete &= bool(given) or not is_spread(call)
            passed.append(given or default)
        found = list(dict.fromkeys(filter(None, passed or [default]))), complete
        if function not in self._searching:
            self._passed[parameter] = found
        return found

    def receivers(self, node: ast.expr, call: ast.Call) -> list[ast.arg]:
        """The parameters of the project's functions that receive one argument of a call."""
        found = []
        for target in self.targets(call):
            positional = scopes.parameters(target.node)[target.bound :]
            candidates = [*enumerate(positional), *((None, arg) for arg in target.node.args.kwonlyargs)]
            found += [arg for position, arg in candidates if argument(call, position, arg.arg) is node]
        return found

    def called_by(self, body: ast.AST) -> list[Callable]:
        """The functions that a function or module runs, hands to a call, or reads as a property."""
        if body not in self._called:
            found: list[Callable] = []
            scope = body if isinstance(body, Callable) else None
            for call in within(body, ast.Call):
                if scope or not function_of(call):
                    found += self.run_by(call)
            if isinstance(body, Callable) and (cls := class_around(body.args)):
                found += self._properties_read(body, cls)
            self._called[body] = list(dict.fromkeys(found))
        return self._called[body]

    def run_by(self, call: ast.Call) -> list[Callable]:
        """The functions that a call runs, or is passed as callbacks.

        Inference is costly, so only names that the project defines or stores are looked at.
        """
        found: list[Callable] = []
        for node in (call.func, *arguments(call)):
            name = last_name(node)
            if name in self._callable_names or (node is call.func and (not name or own_attribute(node))):
                values = self._callees(node)
                handed = [value for value in values if node is call.func or isinstance(value, Function)]
                found += [target.node for value in handed for target in self._functions(value)]
                if UNKNOWN in values and node is call.func and isinstance(node, ast.Attribute):
                    found += self._layer_methods.get(name, ()) if own_attribute(node.value) else ()
        return found

    def _properties_read(self, body: Callable, cls: ast.ClassDef) -> list[Def]:
        properties = self._properties(cls)
        names = properties.keys() & {node.attr for node in within(body, ast.Attribute)} if properties else ()
        return [method for name in sorted(names) for method in properties[name]]

    def _find_properties(self, cls: ast.ClassDef) -> dict[str, list[Def]]:
        found: dict[str, list[Def]] = {}
        for member in (member for owner in self._project.classes.family(cls) for member in owner.body):
            if isinstance(member, Def) and decorated(member, "property", "cached_property"):
                found.setdefault(member.name, []).append(member)
        return found

    @cached_property
    def _callable_names(self) -> set[str]:
        names: set[str] = set()
        for module in self._project.modules:
            names.update(node.name for node in module.nodes(ast.FunctionDef))
            names.update(node.name for node in module.nodes(ast.ClassDef))
        renamings = (pair for module in self._project.modules for pair in module.renamed.items())
        return names.union(*(spellings for name, spellings in renamings if name in names))

    @cached_property
    def _layer_methods(self) -> dict[str, list[Def]]:
        """The custom methods of modules, by name. They are the guess for `self.child.name()`."""
        found: dict[str, list[Def]] = {}
        for cls in self._project.classes.modules:
            for method in cls.body:
                if isinstance(method, Def) and method.name not in torch_api.MODULE_ATTRIBUTES:
                    found.setdefault(method.name, []).append(method)
        return found

    def reach(self, roots: Iterable[ast.AST]) -> set[ast.AST]:
        """These functions or modules, and every function that they can run."""
        return set(reachable(roots, self.called_by))

    def made_in(self, code: ast.AST) -> list[ast.Call]:
        """The calls in a statement or an expression, and in every function that these can run."""
        calls = within(code, ast.Call)
        bodies = self.reach(target.node for call in calls for target in self.targets(call))
        return [*calls, *(call for body in bodies for call in within(body, ast.Call))]

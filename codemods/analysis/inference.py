"""What an expression can hold: names, attributes and operators, followed across files."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable
from dataclasses import replace
from posixpath import join
from typing import TYPE_CHECKING

from codemods.analysis import scopes, torch_api
from codemods.analysis.call_results import call_result
from codemods.analysis.classes import class_of, self_name
from codemods.analysis.imports import SUPPORT_MODULE
from codemods.analysis.narrowing import is_bare
from codemods.analysis.source import Module
from codemods.analysis.syntax import (
    Def,
    argument,
    assigned_value,
    decorated,
    function_of,
    last_name,
    module_of,
    parent,
    returned,
    string,
)
from codemods.analysis.values import (
    ANYTHING,
    NONE,
    NOTHING,
    NUMBER,
    UNKNOWN,
    Class,
    Container,
    Device,
    External,
    Function,
    Instance,
    Made,
    Namespace,
    Plain,
    Stream,
    Tensor,
    Value,
    Values,
    one,
)

if TYPE_CHECKING:
    from codemods.analysis.project import Project

_MAX_DEPTH = 48
_MAX_FRESH_STARTS = 2
_MAX_STEPS = 3000
_MAX_VALUES = 48
_MAX_HEIRS = 48
_MAX_NAME = 120


class Inference:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._known: dict[ast.AST, Values] = {}
        self._provisional: dict[ast.AST, Values] = {}
        self._open: set[ast.AST] = set()
        self._cuts = 0
        self._fresh_starts = 0
        self._steps = 0

    def of(self, node: ast.AST) -> Values:
        """What an expression holds, or what a binding or assignment target is given."""
        if (found := self._known.get(node)) is not None:
            return found
        is_too_far = len(self._open) > _MAX_DEPTH or self._steps > _MAX_STEPS
        if node in self._open or node in self._provisional or is_too_far:
            self._cuts += 1
            return self._provisional.get(node, NOTHING if node in self._open else ANYTHING)
        cuts = self._cuts
        self._open.add(node)
        self._steps += 1
        try:
            found = self._infer(node)
        finally:
            self._open.discard(node)
        if len(found) > _MAX_VALUES:
            found = ANYTHING | frozenset(filter(self._project.classes.is_wrapper, found))
        if self._steps > _MAX_STEPS:
            found |= ANYTHING  # kept as it is, so that the next question does not get lost the same way
        elif self._open and self._cuts != cuts:
            # Cut short by a cycle or the depth limit: good enough for this question, but not for the next.
            self._provisional[node] = found
            return found
        if not self._open:
            self._provisional.clear()
            if not self._fresh_starts:
                self._steps = 0
        found = self._known[node] = found or ANYTHING
        return found

    def afresh(self, node: ast.AST) -> Values:
        """Infer as if no other question were open, for an answer that will be kept."""
        saved = self._open, self._provisional, self._cuts
        self._open, self._provisional = set(), {}
        self._fresh_starts += 1
        try:
            return self.of(node)
        finally:
            self._fresh_starts -= 1
            self._open, self._provisional, self._cuts = saved
            if not self._open and not self._fresh_starts:
                self._steps = 0

    def union(self, nodes: Iterable[ast.AST]) -> Values:
        return NOTHING.union(*map(self.of, nodes))

    def _infer(self, node: ast.AST) -> Values:
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return self._assigned(node)
        match node:
            case ast.Name():
                return self.narrowed(node, self._name(node))
            case ast.Attribute():
                return self.narrowed(node, self._attribute(node))
            case ast.Call():
                return call_result(self._project, node)
            case ast.Constant(value=str(text)):
                return one(Plain("string", text[:_MAX_NAME]))
            case ast.Constant(value=value):
                return one(
                    NONE if value is None else NUMBER if isinstance(value, int | float) else Plain("other")
                )
            case ast.JoinedStr(values=parts):
                return one(Plain("string", f"{string(parts[0]) or ''}{{}}" if parts else ""))
            case ast.Subscript():
                return self._project.containers.subscript(node)
            case ast.List() | ast.ListComp() | ast.GeneratorExp():
                return one(Container("list", node))
            case ast.Tuple():
                return one(Container("tuple", node))
            case ast.Dict() | ast.DictComp():
                return one(Container("dict", node))
            case ast.Set() | ast.SetComp():
                return one(Container("set", node))
            case ast.BinOp(left=left, right=right):
                return self._arithmetic(node, self.of(left), self.of(right))
            case ast.Compare(
                left=left, ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() | ast.Eq() | ast.NotEq()]
            ):
                return self._arithmetic(node, self.of(left), self.of(node.comparators[0]))
            case ast.Compare() | ast.UnaryOp(op=ast.Not()):
                return one(NUMBER)
            case ast.UnaryOp(operand=operand):
                return self._arithmetic(node, self.of(operand), one(NUMBER))
            case ast.NamedExpr(value=value):
                return self.of(value)
            case ast.IfExp():
                return self.union([node.body, node.orelse])
            case ast.BoolOp():
                return self.union(node.values)
            case ast.Lambda() | ast.FunctionDef() | ast.AsyncFunctionDef():
                return one(Function(node))
            case ast.ClassDef():
                return one(Class(node))
            case ast.alias():
                return self._imported(node)
            case ast.arg():
                return self._parameter(node)
        return ANYTHING

    def narrowed(self, node: ast.Name | ast.Attribute, values: Values) -> Values:
        """Without the wrappers, where the code has ruled them out."""
        made = (v for v in values if isinstance(v, Made | Instance) and v.call)
        wrappers = frozenset(filter(self._project.classes.is_wrapper, made))
        if not wrappers or not is_bare(node):
            return values
        return values - wrappers or NOTHING.union(*(self.member(wrapper, "module") for wrapper in wrappers))

    def _name(self, node: ast.Name) -> Values:
        if bindings := scopes.bindings(node):
            return self.union(bindings)
        if hasattr(builtins, node.id):
            return one(External(node.id))
        return self._starred(module_of(node), node.id, set()) or ANYTHING

    def _assigned(self, target: ast.AST) -> Values:
        if (value := assigned_value(target)) and not isinstance(value, ast.Starred):
            return self.of(value)
        containers = self._project.containers
        match parent(target):
            case ast.AugAssign(value=value) as statement:
                before = self._name(target) if isinstance(target, ast.Name) else ANYTHING
                if isinstance(target, ast.Attribute):
                    before = self._attribute(target)
                lists = frozenset(old for old in before if isinstance(old, Container))
                return lists or self._arithmetic(statement.target, before, self.of(value))
            case ast.For(iter=source) | ast.comprehension(iter=source):
                return containers.iterate(self.of(source))
            case ast.withitem(context_expr=manager):
                return self.of(manager)
            case ast.Tuple(elts=targets) | ast.List(elts=targets) as row:
                starred = any(isinstance(other, ast.Starred) for other in targets)
                return containers.item(
                    self.of(row), None if starred else list[ast.AST](targets).index(target)
                )
            case ast.AnnAssign():
                return NOTHING
        return ANYTHING

    def _parameter(self, parameter: ast.arg) -> Values:
        function = function_of(parameter)
        assert function is not None
        if isinstance(function, Def) and (cls := class_of(function)):
            if parameter.arg == self_name(function):
                return one(Instance(cls))
            if decorated(function, "classmethod") and parameter in scopes.parameters(function)[:1]:
                return one(Class(cls))
        if self._fresh_starts >= _MAX_FRESH_STARTS and not self._project.calls.knows_callers(function):
            self._cuts += 1  # finding callers needs the callers' callers, and so on through the project
            return ANYTHING
        passed, complete = self._project.calls.passed_to(parameter)
        values = self.union(passed)
        if (
            not complete
            and parameter.annotation
            and self.of(parameter.annotation) == one(External("torch.Tensor"))
        ):
            return values | {Tensor()}
        return values if complete else values | ANYTHING

    def _imported(self, alias: ast.alias) -> Values:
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
        if (path := imports.file(location)) and (module := self._project.module(path)):
            bindings = scopes.bindings_by_scope(module, name).get(module.tree)
            found = self.union(bindings) if bindings else self._starred(module, name, seen or set())
        if imports.exists(submodule := join(location, name)) and all(isinstance(v, External) for v in found):
            return one(Namespace(submodule))
        return found

    def _starred(self, module: Module, name: str, seen: set[Module]) -> Values:
        """What the star imports of a module give for a name. Those from outside can only be guessed."""
        if module in seen:
            return NOTHING
        seen.add(module)
        guesses = NOTHING
        for statement in reversed(module.nodes(ast.ImportFrom)):
            if statement.names[0].name != "*":
                continue
            if (origin := self._project.imports.origin(module.path, statement)) is None:
                guesses |= {External(torch_api.canonical(f"{statement.module}.{name}"))}
            elif found := self.exported(origin, name, seen):
                return found
        return guesses

    def _attribute(self, node: ast.Attribute) -> Values:
        earlier = NOTHING
        if stores := self._stores_beside(node):
            found, certain = scopes.reaching(node, stores, function_of(node) or module_of(node).tree)
            earlier = self.union(found)
            if certain:
                return earlier
        if isinstance(node.value, ast.Call) and last_name(node.value.func) == "super":
            return self._inherited(node)
        return earlier.union(*(self.member(owner, node.attr) for owner in self.of(node.value)))

    def _stores_beside(self, node: ast.Attribute) -> list[ast.Attribute]:
        """The assignments to this very `a.b` in the same function."""
        module = module_of(node)
        key = ("stores", node.attr)
        if key not in module.memo:
            module.memo[key] = [n for n in module.attributes[node.attr] if isinstance(n.ctx, ast.Store)]
        if not module.memo[key] or isinstance(function := function_of(node), ast.Lambda):
            return []
        owner = last_name(node.value)
        return [
            n
            for n in module.memo[key]
            if owner and last_name(n.value) == owner and function_of(n) is function
        ]

    def _inherited(self, node: ast.Attribute) -> Values:
        classes = self._project.classes
        if not (cls := class_of(function_of(node))):
            return ANYTHING
        if members := classes.members(cls, node.attr, skip_own=True):
            return self._bound(members)
        return (
            frozenset(External(f"{base}().{node.attr}") for base in classes.external_bases(cls)) or ANYTHING
        )

    def member(self, owner: Value, name: str) -> Values:
        """What `owner.name` holds."""
        if name == "module" and self._project.classes.is_wrapper(owner):
            call = owner.call if isinstance(owner, Made | Instance) else None
            wrapped = argument(call, 0, "module") if call else None
            return self.of(wrapped) - {owner} if wrapped else ANYTHING  # `self.a = wrap(self.a)`
        match owner:
            case External(prefix) if len(prefix) < _MAX_NAME:
                return one(External(torch_api.canonical(f"{prefix}.{name}")))
            case Made(maker) if torch_api.is_layer(maker) and name in ("weight", "bias"):
                return one(Tensor("sized", "parameter"))
            case Made(maker) if len(maker) < _MAX_NAME:
                return one(External(f"{maker}().{name}"))
            case Namespace(location):
                return self.exported(location, name) or ANYTHING
            case Class(cls) if name == "apply" and self._project.classes.is_autograd_function(cls):
                return frozenset(
                    Function(method, True) for method in self._project.classes.methods(cls, "forward")
                )
            case Class(cls):
                return self._bound(self._project.classes.members(cls, name), instance=False) or ANYTHING
            case Instance():
                return self._instance_member(owner, name)
            case Container("record", ast.Call() as maker):
                field = argument(maker, None, name)
                return self.of(field) if field else self._project.containers.item(one(owner), None) | ANYTHING
            case Tensor() if name in ("data", "grad", "T"):
                return one(
                    replace(
                        owner, role="trainable" if name == "T" and owner.role != "constant" else "constant"
                    )
                )
            case Tensor() if name == "device":
                return one(Device("fixed"))
            case Tensor() | Plain() if name in torch_api.METADATA:
                return one(Plain("other"))
            case Plain("none"):
                return NOTHING
        return ANYTHING

    def _instance_member(self, owner: Instance, name: str) -> Values:
        classes = self._project.classes
        if not owner.call and len(classes.descendants(owner.cls)) > _MAX_HEIRS:
            return ANYTHING | self._bound(classes.members(owner.cls, name))
        possible = [owner.cls] if owner.call else [owner.cls, *classes.descendants(owner.cls)]
        family = classes.mro(owner.cls) if owner.call else classes.family(owner.cls)
        found = self.union(classes.lasting_stores(family, name))
        found |= self._bound(
            dict.fromkeys(member for cls in possible for member in classes.members(cls, name))
        )
        for call in classes.registrations(family, *torch_api.REGISTRATIONS):
            if len(call.args) > 1 and string(call.args[0]) == name:
                is_buffer = last_name(call.func) == "register_buffer"
                found |= one(Tensor()) if is_buffer else self.of(call.args[1])
        if found or classes.stores(family, name):
            return found
        bases = classes.external_bases(owner.cls) - {"object", torch_api.MODULE}
        if name in ("weight", "bias") and any(map(torch_api.is_layer, bases)):
            return one(Tensor("sized", "parameter"))
        return frozenset(External(f"{base}().{name}") for base in bases) or ANYTHING

    def _bound(self, members: Iterable[ast.AST], instance: bool = True) -> Values:
        found = NOTHING
        for member in members:
            if not isinstance(member, Def):
                descriptors = (v for v in self.of(member) if isinstance(v, Made) and SUPPORT_MODULE in v.name)
                found |= self.of(member).difference(descriptors)
            elif decorated(member, "property", "cached_property"):
                found |= self.union(returned(member))
            elif not decorated(member, "setter"):
                bound = decorated(member, "classmethod") or (
                    instance and not decorated(member, "staticmethod")
                )
                found |= {Function(member, bound)}
        return found

    def _arithmetic(self, node: ast.expr, left: Values, right: Values) -> Values:
        return frozenset(_operation(node, first, second) for first in left for second in right)


def _operation(node: ast.expr, left: Value, right: Value) -> Value:
    for side in (left, right):
        if isinstance(side, Made | External) and side.name.startswith("pathlib."):
            return side
    if isinstance(left, Plain) and left.kind == "string":
        return (
            NUMBER if isinstance(node, ast.Compare) else Plain("string", left.text.partition("{}")[0] + "{}")
        )
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        return torch_api.combined(left, right)
    for side in (left, right):
        if isinstance(side, Container | Stream) and isinstance(node, ast.BinOp):
            return Container(side.kind if isinstance(side, Container) else "list", node)
    if isinstance(left, Plain) and isinstance(right, Plain):
        return right if left == NUMBER else left
    return UNKNOWN

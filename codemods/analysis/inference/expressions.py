"""Infers what variables and operators hold. The cache and the budget of all inference are here too.

x = torch.ones(2) if fresh else None    # a tensor or None
y = x * 2
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.call_results import call_result
from codemods.analysis.inference.classes import class_of, self_name
from codemods.analysis.inference.narrowing import is_unwrapped
from codemods.analysis.inference.values import (
    ANYTHING,
    NONE,
    NOTHING,
    NUMBER,
    UNKNOWN,
    Class,
    Container,
    External,
    Function,
    Instance,
    Made,
    Plain,
    Stream,
    Tensor,
    Value,
    Values,
    one,
)
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Def,
    assigned_value,
    decorated,
    function_of,
    module_of,
    parent,
    string,
)

if TYPE_CHECKING:
    from codemods.analysis.inference.project import Project

_OBJECTS = Made | Instance
_MAX_DEPTH = 48
_MAX_FRESH_STARTS = 2
_MAX_STEPS = 3000
_MAX_TRIES = 3
_MAX_VALUES = 48
_MAX_TEXT = 120


class Inference:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._known: dict[ast.AST, Values] = {}
        self._provisional: dict[ast.AST, Values] = {}
        self._tries: dict[ast.AST, int] = {}
        self._open: set[ast.AST] = set()
        self._cuts = 0
        self._fresh_starts = 0
        self._steps = 0
        self._commonest: dict[type[ast.AST], Callable[[Any], Values]] = {
            ast.Name: self._variable,
            ast.Attribute: self._attribute,
            ast.Call: partial(call_result, project),
            ast.Constant: _constant,
            ast.arg: self._parameter,
            ast.alias: project.exports.imported,
        }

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
            found = self._commonest.get(type(node), self._infer)(node)
        finally:
            self._open.discard(node)
        if len(found) > _MAX_VALUES:
            found = ANYTHING | frozenset(filter(self._project.classes.is_wrapper, found))
        is_cut = bool(self._open) and self._cuts != cuts
        if self._steps > _MAX_STEPS or (is_cut and self._tries.get(node, 0) >= _MAX_TRIES):
            found |= ANYTHING  # cached as incomplete, so that later queries do not search again
        elif is_cut:
            self._tries[node] = self._tries.get(node, 0) + 1
            # Cut short by a cycle or the depth limit, so it is cached for this query only.
            self._provisional[node] = found
            return found
        if not self._open:
            self._provisional.clear()
            if not self._fresh_starts:
                self._steps = 0
        found = self._known[node] = found or ANYTHING
        return found

    def in_isolation(self, node: ast.AST) -> Values:
        """As `of`, ignoring the queries in progress, so that the result is complete and can be cached."""
        if known := self._known.get(node):
            return known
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

    def with_full_budget(self, node: ast.AST) -> Values:
        """As `in_isolation`, with a new budget of steps. For results that much depends on, such as bases."""
        spent, self._steps = self._steps, 0
        try:
            return self.in_isolation(node)
        finally:
            self._steps = spent

    def union(self, nodes: Iterable[ast.AST]) -> Values:
        found = NOTHING
        for node in nodes:
            values = self._known.get(node) or self.of(node)
            found = found | values if found else values
        return found

    def _variable(self, node: ast.Name) -> Values:
        return self._assigned(node) if type(node.ctx) is ast.Store else self.narrowed(node, self._name(node))

    def _attribute(self, node: ast.Attribute) -> Values:
        if type(node.ctx) is ast.Store:
            return self._assigned(node)
        return self.narrowed(node, self._project.members.read(node))

    def _infer(self, node: ast.AST) -> Values:
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return self._assigned(node)
        match node:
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
        return ANYTHING

    def narrowed(self, node: ast.Name | ast.Attribute, values: Values) -> Values:
        """The values without the wrappers, if the surrounding code has ruled those out."""
        wrappers = set()
        for value in values:
            if isinstance(value, _OBJECTS) and value.call and self._project.classes.is_wrapper(value):
                wrappers.add(value)
        if not wrappers or not is_unwrapped(node):
            return values
        return values - wrappers or NOTHING.union(
            *(self._project.members.of(wrapper, "module") for wrapper in wrappers)
        )

    def _name(self, node: ast.Name) -> Values:
        if bindings := scopes.bindings(node):
            return self.union(bindings)
        if hasattr(builtins, node.id):
            return one(External(node.id))
        return self._project.exports.starred(module_of(node), node.id, set()) or ANYTHING

    def _assigned(self, target: ast.AST) -> Values:
        if (value := assigned_value(target)) and not isinstance(value, ast.Starred):
            return self.of(value)
        containers = self._project.containers
        match parent(target):
            case ast.AugAssign(value=value) as statement:
                before = self._name(target) if isinstance(target, ast.Name) else ANYTHING
                if isinstance(target, ast.Attribute):
                    before = self._project.members.read(target)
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

    def _arithmetic(self, node: ast.expr, left: Values, right: Values) -> Values:
        return frozenset(_operation(node, first, second) for first in left for second in right)


def _constant(node: ast.Constant) -> Values:
    if isinstance(node.value, str):
        return one(Plain("string", node.value[:_MAX_TEXT]))
    return one(
        NONE if node.value is None else NUMBER if isinstance(node.value, int | float) else Plain("other")
    )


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

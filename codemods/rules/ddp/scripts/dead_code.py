"""Code that surely never runs, and so is no obstacle to a conversion.

    def summary(net, modules=None):    # nobody passes `modules`
        if modules is not None: ...

Unlike `Reach`, which may include too much, this must never call live code dead.
"""

import ast
import operator
from typing import Any

from codemods.analysis.inference.classes import class_around, class_of, is_constructor, own_attribute
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import MODULE, MODULE_ATTRIBUTES
from codemods.analysis.source import scopes
from codemods.analysis.source.count_comparisons import OPERATORS
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    Callable,
    Def,
    ancestors,
    assigned_value,
    call_of,
    decorated,
    function_of,
    guards,
    is_load,
    last_name,
    parent,
)
from codemods.rules.ddp.scripts.reach import Reach

_DEPTH = 4
_COMPARISONS: dict[type[ast.cmpop], Any] = {
    **OPERATORS,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


def is_dead(project: Project, reach: Reach, node: ast.AST) -> bool:
    return DeadCode(project, reach).is_dead(node, _DEPTH)


class DeadCode:
    def __init__(self, project: Project, reach: Reach) -> None:
        self._project, self._reach = project, reach

    def is_dead(self, node: ast.AST, depth: int) -> bool:
        if not depth:
            return False
        if any(self._outcome(test, depth) is (not holds) for test, holds in guards(node)):
            return True
        inner = [node, *ancestors(node)]
        loops = (it for it in inner if isinstance(it, ast.For) and any(part in inner for part in it.body))
        if any(self._outcome(loop.iter, depth) is False for loop in loops):
            return True
        if (function := function_of(node)) is None:
            return False
        if self.is_dead(function, depth - 1):
            return True
        mentions = self._mentions(function)
        return mentions is not None and all(
            it not in self._reach or self.is_dead(it, depth - 1) for it in mentions
        )

    def _mentions(self, function: Callable) -> list[ast.expr] | None:
        """The reads of a function's name. None if it may also run without one, as by `getattr`."""
        project, cls = self._project, class_of(function)
        if isinstance(function, ast.Lambda) or self._reach.may_look_up(cls or function):
            return None
        if function.decorator_list and not decorated(function, "staticmethod", "classmethod"):
            return None
        if cls and is_constructor(function):
            is_alone = not (cls.decorator_list or project.classes.descendants(cls))
            return project.calls.mentions(cls.name) if is_alone else None
        if cls:
            is_plain = project.classes.external_bases(cls) <= {MODULE, "object"}
            is_special = function.name.startswith("__") or function.name in (*MODULE_ATTRIBUTES, "forward")
            if (
                not is_plain
                or is_special
                or any(self._is_dispatched(function, it) for it in self._reach.modules)
            ):
                return None
        return project.calls.mentions(function.name)

    def _is_dispatched(self, method: Def, module: Module) -> bool:
        """Whether a file may call a method through `getattr`, by its name or by one that is computed."""
        names = [call.args[1] for call in module.calls("getattr") if len(call.args) > 1]
        return any(not isinstance(name, ast.Constant) or name.value == method.name for name in names)

    def _outcome(self, test: ast.expr, depth: int) -> bool | None:
        """What a test always gives, if that is known."""
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return None if (inner := self._outcome(operand, depth)) is None else not inner
            case ast.BoolOp(op=op, values=values):
                deciding, outcomes = isinstance(op, ast.Or), [self._outcome(it, depth) for it in values]
                return deciding if deciding in outcomes else None if None in outcomes else not deciding
            case ast.Compare(left=left, ops=[op], comparators=[other]):
                results = {_compared(value, op, other) for value in self.literals(left, depth)}
                return results.pop() if len(results) == 1 else None
            case ast.Compare():
                return None
        truths = {bool(ast.literal_eval(value)) if value else None for value in self.literals(test, depth)}
        return truths.pop() if len(truths) == 1 else None

    def literals(self, node: ast.expr | None, depth: int) -> list[ast.expr | None]:
        """The constants that an expression can be. None stands for anything else."""
        if isinstance(node, ast.Constant) or (isinstance(node, ast.Tuple) and not node.elts):
            return [node]
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return [node if isinstance(node.operand, ast.Constant) else None]
        if isinstance(node, ast.Compare | ast.BoolOp | ast.UnaryOp) and _is_boolean(node):
            return [None if (outcome := self._outcome(node, depth)) is None else ast.Constant(outcome)]
        given: list[ast.expr | None] = []
        if depth and isinstance(node, ast.Name) and function_of(node):
            for binding in scopes.bindings(node):
                is_own = isinstance(binding, ast.Name) and function_of(binding)
                given += (
                    self._passed(binding)
                    if isinstance(binding, ast.arg)
                    else [assigned_value(binding) if is_own else None]
                )
        elif depth and isinstance(node, ast.Attribute) and own_attribute(node) and class_around(node):
            stores = [it for it in self._project.attributes(node.attr) if not is_load(it)]
            is_set_by_name = any(
                module.calls("setattr", "vars") or "__dict__" in module.attributes
                for module in self._reach.modules
            )
            # As a default in a class's body, or as a dataclass's field.
            names = (
                it for module in self._project.mentioning(node.attr) for it in module.names.get(node.attr, ())
            )
            is_set_by_name |= any(
                not is_load(it) and isinstance(scopes.scope_of(it), ast.ClassDef) for it in names
            )
            given = [None] if is_set_by_name else [assigned_value(store) for store in stores]
        return [value for source in given for value in self.literals(source, depth - 1)] or [None]

    def _passed(self, parameter: ast.arg) -> list[ast.expr | None]:
        function = function_of(parameter)
        assert function
        passed, complete = self._project.calls.passed_to(parameter)
        callers = self._project.calls.calls_of(function)
        mentions = self._mentions(function)
        is_known = mentions is not None and all(call_of(it) in callers or _is_in_super(it) for it in mentions)
        return [*passed] if complete and is_known else [None]


def _is_in_super(mention: ast.expr) -> bool:
    outer = parent(mention)
    return isinstance(outer, ast.Call) and last_name(outer.func) in ("super", "isinstance")


def _compared(value: ast.expr | None, op: ast.cmpop, other: ast.expr) -> bool | None:
    if value is None:
        return None
    try:
        left, right = ast.literal_eval(value), ast.literal_eval(other)
        is_identity = isinstance(op, ast.Is | ast.IsNot) and not isinstance(right, bool | None)
        return None if is_identity else bool(_COMPARISONS[type(op)](left, right))
    except (ValueError, TypeError):
        return None


def _is_boolean(node: ast.expr) -> bool:
    """Whether an expression is used for its truth. `a or b` may select a value instead."""
    if isinstance(node, ast.BoolOp):
        return any(map(_is_boolean, node.values))
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    return is_negation or (isinstance(node, ast.Compare) and len(node.ops) == 1)

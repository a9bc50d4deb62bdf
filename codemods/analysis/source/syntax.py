"""Questions about the shape of a tree. Nothing here infers values."""

import ast
import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, TypeVar, cast

from codemods.analysis.source.files import Module
from codemods.analysis.source.files import start as start

Node = TypeVar("Node", bound=ast.AST)
Def = ast.FunctionDef | ast.AsyncFunctionDef
Callable = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Loop = ast.For | ast.AsyncFor | ast.While
_AROUND_ARGUMENTS = ast.keyword | ast.Starred
_Choice = ast.If | ast.IfExp


def parent(node: Any) -> ast.AST:
    outer: ast.AST = node.parent
    return outer


def ancestors(node: Any) -> Iterator[ast.AST]:
    while (node := node.parent) is not None:
        yield node


def module_of(node: Any) -> Module:
    module: Module = node.owner.file
    return module


def location(node: Any) -> str:
    """`path:line`, for a message."""
    return f"{module_of(node).path}:{node.lineno}"


def enclosing(node: ast.AST, kind: type[Node]) -> Node | None:
    return next((outer for outer in ancestors(node) if isinstance(outer, kind)), None)


def function_of(node: Any) -> Callable | None:
    """The function or lambda that a node stands in."""
    owner: Callable | ast.Module = node.owner
    return None if isinstance(owner, ast.Module) else owner


def function_name(node: ast.AST) -> str:
    """The name of the function that a node stands in; empty in a lambda or outside any function."""
    return getattr(function_of(node), "name", "")


def statement_of(node: Any) -> ast.stmt:
    while not isinstance(node, ast.stmt):
        node = node.parent
    return node


def top_statement(node: ast.AST) -> ast.stmt:
    """The top-level statement that is or holds a node."""
    return cast(ast.stmt, [node, *ancestors(node)][-2])


def block_of(statement: ast.stmt) -> list[ast.stmt]:
    """A statement with its siblings."""
    outer = parent(statement)
    for field in ("body", "orelse"):
        if statement in (block := getattr(outer, field, ())):
            return cast(list[ast.stmt], block)
    return cast(ast.Try, outer).finalbody


def inside(node: Any, outer: ast.AST) -> bool:
    while node is not outer and node is not None:
        node = node.parent
    return node is outer


def text(node: ast.AST) -> str:
    """A node's source text."""
    module = module_of(node)
    first, last = module.span(node)
    return module.text[first:last]


def same(first: ast.AST, second: ast.AST) -> bool:
    """Whether two expressions are the same code, apart from formatting."""
    return last_name(first) == last_name(second) and ast.unparse(first) == ast.unparse(second)


def call_of(node: ast.AST) -> ast.Call | None:
    """The call that calls this expression."""
    outer = parent(node)
    return outer if isinstance(outer, ast.Call) and outer.func is node else None


def call_taking(node: ast.AST) -> ast.Call | None:
    """The call that this expression is an argument of."""
    outer = parent(node)
    if isinstance(outer, _AROUND_ARGUMENTS):
        node, outer = outer, parent(outer)
    return outer if isinstance(outer, ast.Call) and outer.func is not node else None


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c` and for `c`; otherwise empty."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def root_of(node: ast.AST) -> ast.AST:
    """`a` for `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node


def keyword(call: ast.Call, name: str) -> ast.keyword | None:
    for word in call.keywords:
        if word.arg == name:
            return word
    return None


def argument(call: ast.Call, position: int | None, name: str = "") -> ast.expr | None:
    """What a call passes at a position or under a name, where that is written out."""
    if word := keyword(call, name):
        return word.value
    if position is None or position >= len(call.args):
        return None
    return None if ast.Starred in map(type, call.args[: position + 1]) else call.args[position]


def is_spread(call: ast.Call) -> bool:
    """Whether a call passes `*arguments` or `**options`."""
    return ast.Starred in map(type, call.args) or any(word.arg is None for word in call.keywords)


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(word.value for word in call.keywords)]


def is_constant(node: ast.AST | None, value: object) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is type(value) and node.value == value


def string(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def is_load(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return isinstance(node.ctx, ast.Load)


def is_written(node: ast.AST) -> bool:
    """`x += 1`, `x[0] = 1` or `x.mul_(2)`."""
    outer = parent(node)
    if isinstance(outer, ast.Subscript) and outer.value is node:
        return not is_load(outer) or is_written(outer)
    if isinstance(outer, ast.Attribute) and outer.attr == "data":
        return is_written(outer)
    is_in_place = re.fullmatch(r"(?!requires_grad)[a-z]\w*_", last_name(outer)) and call_of(outer)
    return bool(is_in_place) or (isinstance(outer, ast.AugAssign) and outer.target is node)


def assigned_value(target: ast.AST) -> ast.expr | None:
    """The expression that a target is given, where it is written out."""
    match parent(target):
        case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.NamedExpr(value=value):
            return value
        case ast.Tuple(elts=targets) | ast.List(elts=targets) as outer:
            whole = assigned_value(outer)
            if isinstance(whole, ast.Tuple | ast.List) and len(whole.elts) == len(targets):
                return dict(zip(targets, whole.elts, strict=True))[cast(ast.expr, target)]
    return None


def source_of_target(target: ast.AST) -> ast.expr | None:
    """As `assigned_value`, or else what a target is unpacked from, looped over or incremented by."""
    holder = next(it for it in ancestors(target) if not isinstance(it, ast.Tuple | ast.List | ast.Starred))
    source = assigned_value(target) or getattr(holder, "iter", None) or getattr(holder, "value", None)
    return source if isinstance(target, ast.expr) else None


def targets_of(value: ast.expr) -> list[ast.expr]:
    """The targets that an expression is assigned to."""
    outer = parent(value)
    if isinstance(outer, ast.Assign) and outer.value is value:
        return outer.targets
    if isinstance(outer, ast.AnnAssign | ast.NamedExpr) and outer.value is value:
        return [outer.target]
    if isinstance(outer, ast.IfExp) and outer.test is not value:
        return targets_of(outer)
    if isinstance(outer, ast.Tuple | ast.List):
        rows = [row.elts for row in targets_of(outer) if isinstance(row, ast.Tuple | ast.List)]
        return [row[outer.elts.index(value)] for row in rows if len(row) == len(outer.elts)]
    return []


def conditions(node: ast.AST) -> list[tuple[ast.expr, bool]]:
    """The tests of the `if`s around a node in its function, each with the result that leads to the node."""
    found = []
    for outer in ancestors(node):
        if isinstance(outer, Callable):
            break
        if isinstance(outer, _Choice) and node is not outer.test:
            holds = node in outer.body if isinstance(outer, ast.If) else node is outer.body
            found.append(_without_negations(outer.test, holds))
        node = outer
    return found


def _without_negations(test: ast.expr, holds: bool) -> tuple[ast.expr, bool]:
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, holds = test.operand, not holds
    return test, holds


def conjuncts(test: ast.expr) -> list[ast.expr]:
    """`a` and `b` for `a and b`; otherwise the test itself."""
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]


def exits_before(node: ast.AST) -> list[ast.If]:
    """The `if ...: return` statements that come before a node in its function, the innermost first."""
    found: list[ast.If] = []
    for outer in (node, *ancestors(node)):
        if isinstance(outer, Callable):
            break
        if isinstance(outer, ast.stmt):
            block = block_of(outer)
            choices = (other for other in block[: block.index(outer)] if isinstance(other, ast.If))
            found += [choice for choice in choices if isinstance(choice.body[-1], ast.Return)]
    return found


def guards(node: ast.AST) -> list[tuple[ast.expr, bool]]:
    """The `conditions` of a node, and the tests of the `if ...: return` statements before it."""
    return conditions(node) + [_without_negations(choice.test, False) for choice in exits_before(node)]


def within(outer: ast.AST, kind: type[Node]) -> list[Node]:
    """The nodes of one type below a statement or expression, in source order."""
    nodes = module_of(outer).nodes(kind)
    if not nodes or isinstance(outer, ast.Module):
        return nodes
    end = cast(Any, outer).end_lineno, cast(Any, outer).end_col_offset
    return nodes[bisect_left(nodes, start(outer), key=start) : bisect_left(nodes, end, key=start)]


def own_nodes(function: Callable, kind: type[Node]) -> list[Node]:
    """As `within`, without what stands in nested functions."""
    return [node for node in within(function, kind) if function_of(node) is function]


def returned(function: Callable) -> list[ast.expr]:
    """The expressions that a function returns."""
    if isinstance(function, ast.Lambda):
        return [function.body]
    return [node.value for node in own_nodes(function, ast.Return) if node.value]


def first_statement(function: Def | ast.ClassDef) -> ast.stmt | None:
    """The first statement after the docstring."""
    body = function.body[ast.get_docstring(function) is not None :]
    return body[0] if body else None


def decorated(function: ast.AST, *names: str) -> bool:
    decorators = getattr(function, "decorator_list", ())
    return bool(decorators) and any(last_name(decorator) in names for decorator in decorators)


def is_main_guard(statement: ast.AST) -> bool:
    """Whether a statement is `if __name__ == "__main__":`."""
    if not isinstance(statement, ast.If) or not isinstance(statement.test, ast.Compare):
        return False
    sides = [statement.test.left, *statement.test.comparators]
    is_about_main = "__name__" in map(last_name, sides) and "__main__" in map(string, sides)
    return is_about_main and not isinstance(statement.test.ops[0], ast.NotEq | ast.IsNot | ast.NotIn)


def has_main_guard(module: Module) -> bool:
    return any(map(is_main_guard, module.tree.body))

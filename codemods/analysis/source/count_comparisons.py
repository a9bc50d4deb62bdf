"""Tests that compare a count, such as that of the GPUs, with a number."""

import ast
import operator
from collections.abc import Callable

_COMPARISONS: dict[type[ast.cmpop], Callable[[int, int], bool]] = {
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_COUNTS = range(9)


def tested_count(test: ast.AST) -> tuple[ast.expr | None, list[bool]]:
    """What a test such as `n > 1` compares with a number, and its outcomes where that is 0, 1, ... 8."""
    match test:
        case ast.Compare(left=count, ops=[op], comparators=[ast.Constant(value=int(limit))]):
            if type(op) in _COMPARISONS:
                return count, [_COMPARISONS[type(op)](n, limit) for n in _COUNTS]
        case ast.Compare(left=ast.Constant(value=int(limit)), ops=[op], comparators=[count]):
            if type(op) in _COMPARISONS:
                return count, [_COMPARISONS[type(op)](limit, n) for n in _COUNTS]
    return None, []

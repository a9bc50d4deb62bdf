"""Conditions that compare a count, such as that of the GPUs, with a number.

if torch.cuda.device_count() > 1: ...
if 0 < len(gpu_ids): ...
"""

import ast
import operator
from collections.abc import Callable

OPERATORS: dict[type[ast.cmpop], Callable[[int, int], bool]] = {
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_COUNTS = range(9)


def tested_count(test: ast.AST) -> tuple[ast.expr | None, list[bool]]:
    """The expression that a test such as `n > 1` counts, and the test's results for the counts 0 to 8."""
    match test:
        case ast.Compare(left=count, ops=[op], comparators=[ast.Constant(value=int(limit))]):
            if type(op) in OPERATORS:
                return count, [OPERATORS[type(op)](n, limit) for n in _COUNTS]
        case ast.Compare(left=ast.Constant(value=int(limit)), ops=[op], comparators=[count]):
            if type(op) in OPERATORS:
                return count, [OPERATORS[type(op)](limit, n) for n in _COUNTS]
    return None, []

"""Conditions that hold on one rank alone.

if dist.get_rank() == 0: ...
if is_main_process(): ...
"""

import ast
import re

from codemods.analysis.inference.dataflow import assigned
from codemods.analysis.source.syntax import guards, is_constant, last_name, parent, string

_RANK = re.compile(r"(\w*_)?(rank|RANK)")
_ONE_PROCESS = re.compile(r"(rank == -1|world_size(\(\))? == 1)\b(?!.* or )")
_MAIN = re.compile(r"_?(is_(main|master|primary|root|chief)(_process|_proc|_rank)?|(main|master)_process)")


def one_rank_test(node: ast.AST) -> ast.expr | None:
    """The test that keeps a node to rank 0, if the other ranks have no branch of their own."""
    tests = guards(node)
    if any(holds and _ONE_PROCESS.search(ast.unparse(test)) for test, holds in tests):
        return None
    for test, holds in tests:
        choice = parent(test)
        while isinstance(choice, ast.UnaryOp):
            choice = parent(choice)
        if _is_main(test, holds) and not (isinstance(choice, ast.If | ast.IfExp) and choice.orelse):
            return test
    return None


def _is_main(test: ast.expr, holds: bool) -> bool:
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            return _is_main(inner, not holds)
        case ast.BoolOp(op=operator, values=parts):
            if isinstance(operator, ast.And) == holds:
                return any(_is_main(part, holds) for part in parts)
            # `not distributed or rank == 0`
            return len(parts) == 2 and _is_main(parts[1], holds) and "distributed" in ast.unparse(parts[0])
        case ast.Compare(left=left, ops=[operator], comparators=[right]) if _is_rank(left):
            is_first = is_constant(right, 0) or ast.unparse(right)[1:-1] in ("-1, 0", "0, -1")
            agree = (ast.Eq, ast.In, ast.LtE) if holds else (ast.NotEq, ast.NotIn, ast.Gt)
            return is_first and isinstance(operator, agree)
    named = test.func if isinstance(test, ast.Call) else test
    if _MAIN.fullmatch(last_name(named)):
        return holds
    return (_is_rank(test) and not holds) or any(
        _is_main(it, holds) for it in assigned(test) if isinstance(it, ast.Compare)
    )


def _is_rank(node: ast.expr) -> bool:
    if isinstance(node, ast.Subscript):
        return bool(_RANK.fullmatch(string(node.slice) or ""))
    name = last_name(node.func if isinstance(node, ast.Call) else node)
    return bool(_RANK.fullmatch(name)) or name in ("gpu_id", "gpu")

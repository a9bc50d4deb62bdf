"""Records which of a few chosen statements run.

A call is compiled in before each of them. That keeps the files and their line numbers as they are, and
costs far less than `sys.settrace`, which slows down every function of torch as well.
"""

from __future__ import annotations

import ast
import builtins
import json
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from .hooks import Function, wrap

_MARKER = "_migrate_ddp_reached"
with open(os.environ["MIGRATE_DDP_COVERAGE"], encoding="utf-8") as _file:
    _REQUEST = json.load(_file)
_STATEMENTS: dict[str, dict[str, int]] = _REQUEST["statements"]
"""For each file, the number of the statement at each "line:column"."""
_reached: set[int] = set()


def install() -> None:
    if os.environ["MIGRATE_DDP_COMMIT"] == _REQUEST["commit"]:
        setattr(builtins, _MARKER, _record)
        wrap(SourceFileLoader, "get_code", _get_code)
        vars(_run_script)["__cantrace__"] = True  # or the script could not use a profiler
        sys.addaudithook(_run_script)


def _record(number: int) -> None:
    if number not in _reached:
        _reached.add(number)
        descriptor = os.open(_REQUEST["reached"], os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, b"%d\n" % number)
        os.close(descriptor)


def _get_code(get_code: Function, loader: SourceFileLoader, fullname: str) -> Any:
    return _compiled(loader.path) or get_code(loader, fullname)


def _run_script(event: str, arguments: tuple[Any, ...]) -> None:
    """Python compiles the script itself, without a loader. So the marked code runs here, in its place."""
    is_script = event == "exec" and sys._getframe().f_back is None
    if is_script and (code := _compiled(arguments[0].co_filename)):
        exec(code, vars(sys.modules["__main__"]))
        sys.exit()


def _compiled(path: str) -> CodeType | None:
    """None for a file that has no chosen statement."""
    if not (numbers := _STATEMENTS.get(os.path.realpath(path))):
        return None
    with open(path, "rb") as file:
        tree = _Marking(numbers).visit(ast.parse(file.read(), path))
    return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


class _Marking(ast.NodeTransformer):
    def __init__(self, numbers: dict[str, int]) -> None:
        self._numbers = numbers

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr):
            return node
        self.generic_visit(node)
        if (
            not isinstance(node, ast.stmt)
            or (place := f"{node.lineno}:{node.col_offset}") not in self._numbers
        ):
            return node
        call = ast.Call(ast.Name(_MARKER, ast.Load()), [ast.Constant(self._numbers[place])], [])
        return [ast.copy_location(ast.Expr(call), node), node]

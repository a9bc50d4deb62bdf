"""Code that already copes with several releases of a library."""

import ast
import re
from collections.abc import Collection

from codemods.analysis.source.syntax import ancestors, guards, statement_of, text

_ASKS_FOR_RELEASE = re.compile(r"version|\bPY[23]|hasattr|getattr|_(MAJOR|MINOR)\b|signature", re.IGNORECASE)
_CATCHES_REMOVAL = re.compile(r"ImportError|ModuleNotFoundError|AttributeError|TypeError")
_CATCHES_ALL = re.compile(r"(Base)?Exception")


def has_fallback(node: ast.AST, attributes: Collection[str] = ()) -> bool:
    """Whether a node is under a version check, or in a `try` that expects it to fail.

    If `attributes` are given, a `hasattr` that asks for another one is no version check.
    """
    tests = [test for test, _ in guards(node)]
    tests += [outer.values[0] for outer in ancestors(node) if isinstance(outer, ast.BoolOp)]
    if attributes:
        tests = [it for it in tests if _asked_for(it) in (None, *attributes)]
    attempts = (outer for outer in ancestors(node) if isinstance(outer, ast.Try))
    return any(_ASKS_FOR_RELEASE.search(text(test)) for test in tests) or any(
        _expects_failure(attempt, statement_of(node)) for attempt in attempts
    )


def _asked_for(test: ast.expr) -> str | None:
    match test:
        case ast.Call(func=ast.Name(id="hasattr"), args=[_, ast.Constant(value=str(name))]):
            return name
    return None


def _expects_failure(attempt: ast.Try, statement: ast.stmt) -> bool:
    """Whether a `try` guards against a removed name. A long one is assumed to be there for other errors."""
    is_import = isinstance(statement, ast.Import | ast.ImportFrom)
    is_short = (attempt.body[-1].end_lineno or 0) - attempt.lineno <= 3
    caught = [text(handler.type) if handler.type else "Exception" for handler in attempt.handlers]
    return (is_import or is_short) and any(
        _CATCHES_REMOVAL.search(kind) or _CATCHES_ALL.fullmatch(kind) for kind in caught
    )

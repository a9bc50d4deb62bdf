"""Imports a class. If its file is a training script, only the imports, definitions and constants are run."""

from __future__ import annotations

import ast
import functools
import importlib
import os
import sys
import types
from contextlib import suppress
from typing import Any

_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


@functools.lru_cache(maxsize=None)
def _module(path: str) -> types.ModuleType:
    folder, names = os.path.dirname(os.path.abspath(path)), [os.path.basename(path)[: -len(".py")]]
    with open(path, "rb") as file:
        tree = ast.parse(file.read(), os.path.abspath(path))
    sys.path.append(folder)  # for a file that imports its neighbours as a script would
    while folder != os.getcwd() and not os.path.samefile(folder, "src" if os.path.isdir("src") else "."):
        folder, package = os.path.split(folder)
        names.insert(0, package)
        sys.path.append(folder)
    if os.path.exists("__init__.py") and any(getattr(node, "level", 0) >= len(names) for node in tree.body):
        sys.path.append(os.path.dirname(folder))
        names.insert(0, os.path.basename(folder))
    name = ".".join(names[:-1] if names[-1] == "__init__" else names)
    return (
        _definitions_only(tree, name, path)
        if any(map(_does_work, tree.body))
        else importlib.import_module(name)
    )


def _does_work(statement: ast.stmt) -> bool:
    """Whether a top-level statement shows that the file is a script."""
    if isinstance(statement, _DEFINITIONS) or _is_main_guard(statement):
        return False
    names = {getattr(node, "attr", getattr(node, "id", "")) for node in ast.walk(statement)}
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return is_call or isinstance(statement, (ast.For, ast.While, ast.With)) or bool(names & _SCRIPT_WORDS)


_SCRIPT_WORDS = {"parse_args", "parse_known_args", "DataLoader", "DataParallel", "backward"}


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.dump(statement.test)


def _is_harmless(statement: ast.stmt) -> bool:
    """Whether a statement is a definition, or sets a constant such as a size or a device."""
    calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    pure = ("device", "is_available", "getLogger", "append", "insert", "dirname", "abspath", "join", "str")
    simple = all(getattr(call, "attr", getattr(call, "id", "")) in pure for call in calls)
    return isinstance(statement, _DEFINITIONS) or (simple and not isinstance(statement, ast.While))


def _definitions_only(tree: ast.Module, name: str, path: str) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = os.path.abspath(path), name.rpartition(".")[0]
    for statement in filter(_is_harmless, tree.body):
        code = compile(ast.Module([statement], []), module.__file__, "exec", dont_inherit=True)
        with suppress(Exception):
            exec(code, vars(module))
    return module


def class_at(path: str, name: str) -> Any:
    return getattr(_module(path), name)

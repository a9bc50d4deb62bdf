"""Monkey-patching and import hooks, shared by the virtual GPUs and the verification runs."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Callable

Function = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Function) -> None:
    """From now on `owner.name(...)` calls `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(wrapped)["__prepare_scriptable__"] = lambda: original  # what TorchScript compiles instead
    setattr(owner, name, wrapped)


def replace(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def returning(value: object) -> Function:
    """Returns a new stub function. Importing `torch._dynamo` fails if two torch functions are one object."""

    def stub(*args: object, **kwargs: object) -> object:
        return value

    return stub


def run_shadowed_sitecustomize(folder: str) -> None:
    """Runs the user's own `sitecustomize`, which ours in `folder` hides from Python."""
    folders = [os.path.abspath(entry) for entry in sys.path]
    later = folders[folders.index(folder) + 1 :] if folder in folders else []
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def after_import(name: str, action: Callable[[], object]) -> None:
    """Calls `action` once the program has imported the module `name`.

    Importing it ourselves would be too early: programs set environment variables before they import torch.
    """
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec

"""Notes the arguments with which tests and training build and call a class, for its probe."""

from __future__ import annotations

import inspect
import io
import json
import os
import pickle
import types
import weakref
from contextlib import suppress
from typing import Any

import torch

from .hooks import Function, wrap

_REQUEST = json.loads(os.environ["MIGRATE_DDP_CALLS"])
_MOST_BYTES = 20_000_000
_built: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
_attempts: dict[str, int] = {}


def install() -> None:
    def watch_subclass(cls: Any, /, **options: Any) -> None:
        super(torch.nn.Module, cls).__init_subclass__(**options)
        if cls.__name__ in _REQUEST["names"]:
            wrap(cls, "__init__", _note_building)
            cls.__init__.__signature__ = inspect.signature(cls.__init__)  # for getfullargspec

    torch.nn.Module.__init_subclass__ = classmethod(watch_subclass)  # type: ignore[method-assign,assignment]
    wrap(torch.nn.Module, "__call__", _note_call)


def _file_for(module: Any) -> str:
    return os.path.join(_REQUEST["folder"], f"{type(module).__name__}.call")


def _note_building(build: Function, module: Any, /, *args: Any, **kwargs: Any) -> None:
    name = type(module).__name__
    wanted = (
        name in _REQUEST["names"] and _attempts.get(name, 0) < 100 and not os.path.exists(_file_for(module))
    )
    _attempts[name] = _attempts.get(name, 0) + 1
    arguments = _packed(build, (module, *args), kwargs) if wanted else None
    build(module, *args, **kwargs)
    if arguments is not None:
        with suppress(TypeError):  # it cannot be hashed
            _built[module] = arguments


def _note_call(call: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(module).__name__ in _REQUEST["names"] and not os.path.exists(_file_for(module)):
        with suppress(TypeError, StopIteration, OSError):
            # A replica shares its original's hooks, and nothing else tells whose it is.
            built = next(v for it, v in list(_built.items()) if it._forward_hooks is module._forward_hooks)
            record = {"build": built, "call": _packed(type(module).forward, (module, *args), kwargs)}
            with open(_file_for(module), "xb") as file:
                pickle.dump(record, file)
    return call(module, *args, **kwargs)


class _WithoutChangedClasses(pickle.Pickler):
    """Refuses instances of the changed classes, which may not work on the other side."""

    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ in _REQUEST["names"]:
            raise pickle.PicklingError
        return NotImplemented


def _packed(function: Function, args: Any, kwargs: Any) -> dict[str, bytes]:
    """Each argument that can be saved, by its name. The probe guesses the rest."""
    pickling = types.SimpleNamespace(Pickler=_WithoutChangedClasses, dump=pickle.dump, __name__="pickle")
    packed = {}
    with suppress(TypeError, ValueError):
        for name, value in list(inspect.signature(function).bind(*args, **kwargs).arguments.items())[1:]:
            with suppress(Exception):
                file = io.BytesIO()
                torch.save(value, file, pickling)
                if file.tell() < _MOST_BYTES:
                    packed[name] = file.getvalue()
    return packed

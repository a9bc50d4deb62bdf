"""A method that is set on one layer, and that its replicas run with their own weights."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from .buffers import Replicated


def set_method(module: Any, name: str, method: Any) -> None:
    """`setattr`. On a replica the method is bound to, or closes over, that replica."""
    if isinstance(module, nn.Module) and not isinstance(vars(type(module)).get(name), Replicated):
        module.__class__ = _patchable(module.__class__, name)  # type: ignore[arg-type]
    setattr(module, name, method)


@functools.lru_cache(maxsize=None)
def _patchable(kind: Any, name: str) -> Any:
    """A subclass of the same name, as torch.nn.utils.parametrize makes one."""

    def reduce(module: Any, protocol: int) -> Any:
        return _new_patchable, (kind, name), getattr(module, "__getstate__", vars(module).copy)()

    members = {"__module__": kind.__module__, "__reduce_ex__": reduce, name: Replicated()}
    return type(kind)(kind.__name__, (kind,), members)


def _new_patchable(kind: Any, name: str) -> Any:
    return object.__new__(_patchable(kind, name))

"""A `forward` that is set on one layer, and that its replicas run with their own weights."""

from __future__ import annotations

import functools
from typing import Any

from .buffers import Replicated


def set_forward(module: Any, forward: Any) -> None:
    """`module.forward = forward`. On a replica it is bound to, or closes over, that replica."""
    module.__class__ = _patchable(type(module))
    module.forward = forward


@functools.lru_cache(maxsize=None)
def _patchable(kind: Any) -> Any:
    """A subclass of the same name, as torch.nn.utils.parametrize makes one."""
    if "_unpatched" in vars(kind):
        return kind
    members = {
        "__module__": kind.__module__,
        "__reduce_ex__": lambda module, _: (_new_patchable, (kind,), vars(module)),
        "_unpatched": kind,
        "forward": Replicated(),
    }
    return type(kind)(kind.__name__, (kind,), members)


def _new_patchable(kind: Any) -> Any:
    return object.__new__(_patchable(kind))

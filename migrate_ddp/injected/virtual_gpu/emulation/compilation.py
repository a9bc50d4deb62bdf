"""`torch.compile` traces where it can, but graphs run eagerly: generated kernels would bypass the tags."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from .. import is_older
from ..patching import Function, replace, wrap

_OLDEST_TRACING_TORCH = "2.13"


def install() -> None:
    wrap(torch, "compile", _compile_eagerly)


def _compile_eagerly(compile_model: Function, *args: Any, **kwargs: Any) -> Any:
    # Other backends would load a GPU toolchain, and `fullgraph` insists that something gets compiled.
    dropped = ("mode", "options") if _prepare_dynamo() else ("mode", "options", "fullgraph")
    options = {key: value for key, value in kwargs.items() if key not in dropped}
    return compile_model(*args, **{**options, "backend": "eager"})


@functools.lru_cache(maxsize=None)
def _prepare_dynamo() -> bool:
    """Returns whether dynamo will trace. It is disabled on a torch whose internals we do not know."""
    if not is_older(torch.__version__, _OLDEST_TRACING_TORCH):
        try:
            importlib.import_module(".dynamo", __package__).install()
            return True
        except (ImportError, AttributeError):
            pass
    replace(importlib.import_module("torch._dynamo").config, disable=True)
    return False

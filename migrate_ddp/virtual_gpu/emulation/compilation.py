"""`torch.compile` returns its usual wrapper, but runs eagerly: generated kernels would bypass the tags."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from ..patching import Function, replace, wrap


def install() -> None:
    wrap(torch, "compile", _compile_eagerly)


def _compile_eagerly(compile_model: Function, *args: Any, **kwargs: Any) -> Any:
    replace(importlib.import_module("torch._dynamo").config, disable=True)
    # Other backends would load a GPU toolchain, and `fullgraph` insists that something gets compiled.
    options = {key: value for key, value in kwargs.items() if key not in ("mode", "options", "fullgraph")}
    return compile_model(*args, **{**options, "backend": "eager"})

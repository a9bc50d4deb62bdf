"""torch.compile, which can trace a model but not the collectives around it."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .job import is_distributed


def compile_model(model: Any = None, **options: Any) -> Any:
    """torch.compile. Under torchrun a wrapper's own code cannot be traced, so the model inside is."""
    if is_distributed() and hasattr(nn.Module, "compile"):
        for layer in model.modules() if isinstance(model, nn.Module) else ():
            if isinstance(layer, nn.DataParallel):
                layer.module.compile(**options)
    return torch.compile(model, **options)

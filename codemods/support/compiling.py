"""torch.compile, which can trace a replica but not the collectives around it."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .job import is_distributed
from .replication import _compiled
from .wrapper import DataParallel, _real_wrapper


def compile_model(model: Any = None, **options: Any) -> Any:
    """torch.compile, around a wrapper or inside one. Under torchrun each rank compiles its replica."""
    compiled: Any = torch.compile(model, **options)
    if is_distributed():
        # Also for a function that calls a wrapper, which then runs that model uncompiled.
        disable = (getattr(torch, "compiler", None) or torch._dynamo).disable
        DataParallel.forward = disable(DataParallel.forward)  # type: ignore[method-assign]
        if isinstance(model, nn.Module):
            call = torch.compile(_call_model, **options)
            # The `forward` of what torch.compile returns is bound to the original, and not to a replica.
            _compiled[compiled] = lambda replica, *args, **kwargs: call(*replica.children(), *args, **kwargs)
            for wrapper in filter(lambda layer: isinstance(layer, DataParallel), model.modules()):
                _compiled[_real_wrapper(wrapper).module] = call
    return compiled


def _call_model(replica: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return replica(*args, **kwargs)

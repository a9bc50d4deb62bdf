"""The functional form of DataParallel."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from .distributed import parallelize  # so that there is always a wrapper
from .job import is_distributed


@functools.lru_cache(maxsize=16)
def _wrapper_of(wrap: Any, module: Any, dim: int) -> Any:
    """Kept, since DDP is slow to start."""
    return wrap(module, dim=dim)


def data_parallel(
    module: Any,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
    wrap: Any = parallelize,
) -> Any:
    """torch.nn.parallel.data_parallel, between the ranks under torchrun."""
    if not is_distributed():
        return nn.parallel.data_parallel(module, inputs, device_ids, output_device, dim, module_kwargs)
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    is_one_gpu = hasattr(device_ids, "is_one_gpu")
    wrapper = wrap(module, device_ids) if is_one_gpu else _wrapper_of(wrap, module, dim)
    return wrapper(*inputs, **(module_kwargs or {}))

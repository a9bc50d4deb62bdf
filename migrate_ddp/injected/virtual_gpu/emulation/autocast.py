"""Emulates CUDA autocast by enabling CPU autocast for the calls that involve a virtual GPU."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..patching import Function
from .tags import device_of, tensors_in

# CUDA's autocast runs these in float32, and the CPU's does not.
_FLOAT32_ON_CUDA = {
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2"),
    *("pow", "__rpow__", "reciprocal", "rsqrt", "softplus", "softmax", "log_softmax", "softmin"),
    *("sum", "cumsum", "cumprod", "logsumexp", "norm", "normalize", "renorm", "dist", "pdist"),
    *("layer_norm", "group_norm", "cosine_similarity"),
}
_LOW_PRECISION_ON_CUDA = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# The CPU's autocast refuses these in the other half precision, and CUDA's leaves them alone.
_UNTOUCHED_ON_CUDA = {"cat", "concat", "concatenate", "stack"}


def run(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not any(device_of(tensor) >= 0 for tensor in tensors_in((*args, *kwargs.values()))):
        return function(*args, **kwargs)
    enabled = torch.is_autocast_enabled("cuda")
    name = getattr(function, "__name__", "")
    if enabled and name == "binary_cross_entropy":
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast."
        )
    dtype = torch.get_autocast_dtype("cuda")
    if enabled and name in _FLOAT32_ON_CUDA and kwargs.get("out") is None:
        args, kwargs = _cast((args, kwargs), torch.float32)
    elif enabled and name in _LOW_PRECISION_ON_CUDA:
        args, kwargs = _cast((args, kwargs), dtype)
    cpu_setting = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    _set_cpu_autocast(enabled and name not in _UNTOUCHED_ON_CUDA, dtype)
    try:
        return function(*args, **kwargs)
    finally:
        _set_cpu_autocast(*cpu_setting)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    eligible = (torch.float16, torch.bfloat16, torch.float32)
    return tree_map_only(
        Tensor, lambda tensor: tensor.to(dtype) if tensor.dtype in eligible else tensor, values
    )


def _set_cpu_autocast(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)

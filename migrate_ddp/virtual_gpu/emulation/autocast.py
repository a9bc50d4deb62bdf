"""CUDA autocast, carried out by the CPU's autocast on just the calls that involve a virtual GPU."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from .patching import Function
from .placement import device_of, tensors_in

# CUDA's autocast runs these in float32, and the CPU's does not.
_FLOAT32_ON_CUDA = {
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2"),
    *("pow", "__rpow__", "reciprocal", "rsqrt", "softplus", "softmax", "log_softmax", "softmin"),
    *("sum", "cumsum", "cumprod", "logsumexp", "norm", "normalize", "renorm", "dist", "pdist"),
    *("layer_norm", "group_norm", "cosine_similarity"),
}


def run(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not any(device_of(tensor) >= 0 for tensor in tensors_in((*args, *kwargs.values()))):
        return function(*args, **kwargs)
    enabled = torch.is_autocast_enabled("cuda")
    name = getattr(function, "__name__", "")
    if enabled and name == "binary_cross_entropy":
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast."
        )
    if enabled and name in _FLOAT32_ON_CUDA and kwargs.get("out") is None:
        args = [_widen(arg) for arg in args]
        kwargs = {key: _widen(value) for key, value in kwargs.items()}
    cpu_setting = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    _set_cpu_autocast(enabled, torch.get_autocast_dtype("cuda"))
    try:
        return function(*args, **kwargs)
    finally:
        _set_cpu_autocast(*cpu_setting)


def _widen(value: object) -> object:
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    return value


def _set_cpu_autocast(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)

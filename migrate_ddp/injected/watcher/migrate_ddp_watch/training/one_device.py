"""For an original that cannot be split between GPUs: keeps it on one, and still comparable."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..hooks import Function, wrap
from . import trace
from .trace import REQUEST

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


class _Thread(threading.local):
    normalising = False


_thread = _Thread()


def install() -> None:
    wrap(functional, "batch_norm", _batch_norm)
    if REQUEST["one_device"]:
        wrap(nn.DataParallel, "__init__", _wrap_for_first_device)
        wrap(nn.parallel, "data_parallel", _run_on_first_device)
    if REQUEST["without_dropout"]:
        for name in _DROPOUTS:
            wrap(functional, name, lambda _dropout, input, *_, **__: input)
        for kind in (nn.RNNBase, nn.MultiheadAttention):
            wrap(kind, "__init__", _build_without_dropout)


def _wrap_for_first_device(initialise: Function, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    initialise(wrapper, *args, **kwargs)
    wrapper.device_ids = wrapper.device_ids[:1]


def _run_on_first_device(
    run: Function, module: Any, inputs: Any, device_ids: Any = None, *args: Any, **kwargs: Any
) -> Any:
    return run(module, inputs, list(device_ids or [0])[:1], *args, **kwargs)


def _build_without_dropout(initialise: Function, layer: Any, /, *args: Any, **kwargs: Any) -> None:
    initialise(layer, *args, **kwargs)
    layer.dropout = 0.0


def _batch_norm(
    normalise: Function,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Where the branch normalised each GPU's chunk by itself, as DataParallel would, do so here too."""

    def run(chunk: Tensor, mean: Tensor | None, variance: Tensor | None) -> Any:
        outer, _thread.normalising = (
            _thread.normalising,
            True,
        )  # under a mode, torch calls this function again
        try:
            return normalise(chunk, mean, variance, weight, bias, training, *args, **kwargs)
        finally:
            _thread.normalising = outer

    if not training or _thread.normalising or torch._C._is_tracing():
        return run(input, running_mean, running_var)
    trace.fact("batch norm", shape=list(input.shape))
    if [-(-len(input) // REQUEST["gpus"]), *input.shape[1:]] not in REQUEST["batch_norm_chunks"]:
        return run(input, running_mean, running_var)
    trace.fact("chunked")
    first, *others = input.chunk(REQUEST["gpus"])
    return torch.cat([run(first, running_mean, running_var), *(run(chunk, None, None) for chunk in others)])

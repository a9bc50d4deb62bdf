"""BatchNorm over the chunks of all ranks, without replacing a layer. It also runs on the CPU."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from typing import Any, Callable, Iterator

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .chunks import _AllReduce


def _normalize(x: Any, mean: Any, var: Any, total: Any = _AllReduce.apply, **options: Any) -> Any:
    """F.batch_norm in training. `total` turns the sums of a chunk into those of the batch."""
    running, shape = (mean, var), [-1] + [1] * (x.ndim - 2)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    var, mean = (it.double() for it in torch.var_mean(wide, [0, *range(2, x.ndim)], unbiased=False))
    sums = total(torch.stack([torch.ones_like(mean), mean, var + mean**2]) * (x.numel() // len(mean)))
    count, mean = sums[0].detach(), sums[1] / sums[0].detach()
    var = (sums[2] / count - mean**2).clamp(min=0)
    for old, new in zip(running, (mean, var * count / (count - 1))):
        if old is not None:
            old.data.lerp_(new.detach().to(old.dtype), options["momentum"])
    scale = (var + options["eps"]).rsqrt() * (1 if options["weight"] is None else options["weight"])
    shift = (0 if options["bias"] is None else options["bias"]) - mean * scale
    return torch.addcmul(shift.to(wide).view(shape), wide, scale.to(wide).view(shape)).to(x.dtype)


class _BatchNormMode(TorchFunctionMode):
    def __init__(self, normalize: Callable[..., Any]) -> None:
        self.normalize = normalize

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_ours = function.__name__ == "batch_norm" and kwargs and kwargs.get("training")
        return (self.normalize if is_ours else function)(*args, **kwargs or {})

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)


def _is_batch_norm(layer: Any) -> bool:
    return isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d))


@contextmanager
def _whole_batch_statistics(module: nn.Module, normalize: Any = _normalize) -> Iterator[None]:
    layers = [(it, vars(it).get("forward")) for it in module.modules() if _is_batch_norm(it)]
    for layer, _ in layers:
        vars(layer)["forward"] = functools.partial(_BatchNormMode(normalize).run, layer.forward)
    try:
        yield
    finally:
        for layer, own in layers:
            vars(layer).update(forward=own) if own else vars(layer).pop("forward")

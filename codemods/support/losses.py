"""Losses that are summed over the ranks, so that large outputs need no gather."""

from __future__ import annotations

import copy
import functools
import re
from typing import Any

import torch

from .chunks import _Gather
from .job import _Job, rank, world_size
from .shard import _Shard, gather, run

_WITH_LABELS = r"CrossEntropyLoss|NLLLoss|cross_entropy|nll_loss"
_BY_ELEMENT = r"(BCE\w*|Huber|KLDiv|(Smooth)?L1|MSE)Loss|binary_cross\w+|kl_div|(huber|(smooth_)?l1|mse)_loss"


def run_apart(model: Any, /, *inputs: Any, **kwargs: Any) -> Any:
    """Like `run`, but the outputs stay on their ranks. Read them through `loss` or `gather`."""
    _Job.defer_gather = _Shard if hasattr(getattr(model, "__self__", model), "_takes_shards") else None
    try:
        return run(model, *inputs, **kwargs)
    finally:
        _Job.defer_gather = None


def loss(criterion: Any, output: Any, target: Any, /, **options: Any) -> Any:
    """The whole batch's `criterion(output, target)`. For torch's own losses a rank sends two numbers."""
    kind, settings = criterion, options
    summed: Any = functools.partial(criterion, **{**options, "reduction": "sum"})
    if isinstance(criterion, torch.nn.Module):
        kind, summed = type(criterion), copy.copy(criterion)
        settings = {**vars(criterion), **criterion.state_dict(keep_vars=True)}
        vars(summed)["reduction"] = "sum"
    if not (isinstance(output, _Shard) and _adds_up(kind, settings, output, target)):
        return criterion(gather(output), gather(target), **options)
    is_own = isinstance(target, _Shard) and target.sizes == output.sizes and target.whole is None
    target = target.rows if is_own else gather(target).split(output.sizes)[rank()]
    total, reduction = summed(output.rows, target), settings.get("reduction", "mean")
    count = target.numel() if reduction == "mean" else len(target)
    if target.shape != output.rows.shape:  # labels, which may be ignored or weighted
        counted, weight = target != settings.get("ignore_index", -100), settings.get("weight")
        count = (counted if weight is None else weight[target.long() * counted] * counted).double().sum()
    mine = torch.stack([total.double(), total.new_ones((), dtype=torch.float64) * count])[None]
    sums = _Gather.apply(mine, [1] * world_size(), output.call, output.anchor()).sum(0)
    return (sums[0] if reduction == "sum" else sums[0] / sums[1].detach()).to(total.dtype)


def _adds_up(kind: Any, settings: dict[str, Any], output: _Shard, target: Any) -> bool:
    """Whether the chunks' sums give the loss. Not if shapes broadcast, a weight has rows, or in fp16."""
    name = kind.__name__ if getattr(kind, "__module__", "").startswith("torch.nn.") else ""
    shape = output.shape[:1] + output.shape[2:] if re.fullmatch(_WITH_LABELS, name) else output.shape
    tensors = [it for it in settings.values() if torch.is_tensor(it)]
    return (
        bool(re.fullmatch(f"{_WITH_LABELS}|{_BY_ELEMENT}", name))
        and (target.shape == shape and not target.requires_grad and output.whole is None)
        and not (settings.get("reduction") == "none" or {"size_average", "reduce"} & set(settings))
        and not any(it.requires_grad or it.ndim >= output.ndim for it in tensors)
        and (output.dtype != torch.half or torch.is_autocast_enabled())
    )


class Shards:
    """A loader's whole batches, with the methods of a sharded loop. `shards` is the faster form."""

    def __init__(self, loader: Any, model: Any = None) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Any:
        return iter(self._loader)

    run, loss = staticmethod(run), staticmethod(loss)
    whole = sized = staticmethod(gather)

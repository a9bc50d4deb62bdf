"""torch's own losses, whose value for a batch follows from their values for its slices."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .job import rank

_CLASS_LOSSES = {"CrossEntropyLoss": "cross_entropy", "NLLLoss": "nll_loss"}
_ELEMENT_LOSSES = {
    "BCELoss": "binary_cross_entropy",
    "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
    "HuberLoss": "huber_loss",
    "KLDivLoss": "kl_div",
    "L1Loss": "l1_loss",
    "MSELoss": "mse_loss",
    "MultiLabelSoftMarginLoss": "multilabel_soft_margin_loss",
    "SmoothL1Loss": "smooth_l1_loss",
}


def _loss_settings(criterion: Any, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name of torch's function behind a criterion, if any, and what it is given."""
    for layer, function in (*_CLASS_LOSSES.items(), *_ELEMENT_LOSSES.items()):
        if type(criterion) is getattr(nn, layer) and not (criterion._forward_hooks or criterion._parameters):
            return function, {**vars(criterion), **criterion._buffers}
        if criterion is getattr(nn.functional, function) and not {"size_average", "reduce"} & set(options):
            return function, options
    return "", {}


def _part_of_loss(criterion: Any, output: Any, target: Any, options: dict[str, Any]) -> Any:
    """A slice's (loss, factor, weight), such that the batch's loss is sum(loss * factor) / sum(weight).

    None if there are no such numbers.
    """
    name, settings = _loss_settings(criterion, options)
    reduction = settings.get("reduction", "mean")
    if not (name and torch.is_tensor(output) and torch.is_tensor(target)) or reduction == "none":
        return None
    for tensor in filter(torch.is_tensor, settings.values()):
        has_rows = tensor.dim() >= output.dim() and len(tensor) > 1
        if tensor.requires_grad or has_rows or tensor.dtype == torch.float16:
            return None
    has_labels = name in _CLASS_LOSSES.values() and target.dim() == output.dim() - 1 > 0
    if not has_labels and target.shape != output.shape:  # broadcasting may pair each sample with all others
        return None
    if reduction == "sum":
        return criterion(output, target, **options), 1, int(rank() == 0)
    counted = target != settings.get("ignore_index", -100) if has_labels else None
    if counted is None or settings.get("weight") is None:
        count = output.numel() if counted is None else counted.sum()
        return criterion(output, target, **options), count, count
    # A slice's own mean would divide by zero if it held only classes that weigh nothing.
    given = {key: settings[key] for key in ("weight", "ignore_index", "label_smoothing") if key in settings}
    total = getattr(nn.functional, name)(output, target, reduction="sum", **given)
    return total, 1, (given["weight"][target.long() * counted] * counted).sum(dtype=torch.float64)

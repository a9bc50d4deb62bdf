"""torch's own losses, whose value for a batch follows from their values for its slices."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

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


def _share_of(criterion: Any, output: Any, target: Any, options: dict[str, Any]) -> tuple[str, Any]:
    """How the slices' losses combine: "sum", "mean" with this slice's weight, or "" if they do not."""
    name, settings = _loss_settings(criterion, options)
    reduction = settings.get("reduction", "mean")
    if not (name and torch.is_tensor(output) and torch.is_tensor(target)) or reduction == "none":
        return "", 0
    for tensor in filter(torch.is_tensor, settings.values()):
        has_rows = tensor.dim() >= output.dim() and len(tensor) > 1
        if tensor.requires_grad or has_rows:
            return "", 0
    has_labels = name in _CLASS_LOSSES.values() and target.dim() == output.dim() - 1 > 0
    if not has_labels and target.shape != output.shape:  # broadcasting may pair each sample with all others
        return "", 0
    if reduction == "sum":
        return "sum", 0
    if not has_labels:
        return "mean", output.numel()
    counted = target != settings.get("ignore_index", -100)
    if settings.get("weight") is None:
        return "mean", counted.sum()
    return "mean", (settings["weight"][target.long() * counted] * counted).sum(dtype=torch.float64)

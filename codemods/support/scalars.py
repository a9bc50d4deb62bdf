"""For code written when a loss was a tensor of one element."""

from __future__ import annotations

from typing import Any

import torch


def first_item(value: Any) -> Any:
    """`value.data[0]`, also for a number and for a tensor or an array with no dimensions."""
    if isinstance(value, (int, float)):
        return value
    if getattr(value, "ndim", None) == 0:
        return value.item()
    return value.data[0] if isinstance(value, torch.Tensor) or not hasattr(value, "ndim") else value[0]

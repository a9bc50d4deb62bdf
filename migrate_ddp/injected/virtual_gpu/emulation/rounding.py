"""Adds rounding errors that differ by GPU, as when real GPUs pick different matmul or convolution kernels."""

from __future__ import annotations

import os
from typing import Any

import torch

from .. import rounding_size
from . import driver
from .tags import tensors_in

OPERATORS = {
    *("mm", "bmm", "mv", "dot", "addmm", "addbmm", "baddbmm", "addmv"),
    *("convolution", "_convolution", "convolution_backward"),
    # The CPU fuses the products of attention and of an LSTM into these.
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"),
    *("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"),
}


def perturb(result: Any, device: int) -> None:
    """Gives each element a relative error that depends only on its position and on the physical GPU."""
    size = rounding_size(os.environ)
    if not size:
        return
    generator = torch._C.Generator().manual_seed(driver.visible()[device])
    for tensor in tensors_in((result,)):
        if tensor.is_floating_point() and tensor.layout == torch.strided:
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            errors = torch.empty(tensor.shape, dtype=dtype).uniform_(-size, size, generator=generator)
            tensor.mul_(errors.add_(1))

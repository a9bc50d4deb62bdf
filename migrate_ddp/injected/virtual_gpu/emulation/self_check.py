"""Tests the emulation at start-up, since it relies on torch internals that a new release may change."""

from __future__ import annotations

import torch

from . import driver


def run() -> None:
    process = driver.process
    # Use two GPUs whatever the settings say, and reset the driver afterwards.
    process.visible, process.used, process.initialized = [0, 1], {0, 1}, True
    try:
        with torch.inference_mode(False), torch.enable_grad():
            _check_devices()
    finally:
        process.visible, process.used, process.initialized = None, set(), False


def _check_devices() -> None:
    # No backward pass: it would start autograd's threads, after which a forked child cannot use autograd.
    first = torch.ones(2, device="cuda:0", requires_grad=True)
    second = (first * 2).to("cuda:1")[:1]
    if (str(first.device), str(second.device), second.requires_grad) != ("cuda:0", "cuda:1", True):
        raise RuntimeError("tensors do not keep their device")
    for other in (second, torch.ones(2)):
        try:
            first + other
        except RuntimeError as error:
            if "same device" not in str(error):
                raise
        else:
            raise RuntimeError("mixing devices goes unnoticed")

"""Makes torch behave as if it had CUDA devices. Tensors stay on the CPU, and each storage carries a tag."""

from __future__ import annotations

import torch

from . import (
    backward,
    children,
    compilation,
    cuda_api,
    data_parallel,
    devices,
    distributed,
    dlpack,
    generators,
    legacy_types,
    self_check,
    storages,
    tensor_api,
    threads,
)

_INSTALLED = "_virtual_gpus"


def install(gpus: int) -> None:
    """Patch torch for the rest of this process's life."""
    # The package can be loaded under two names: its own, and its alias in the user's interpreter.
    if hasattr(torch, _INSTALLED):
        if getattr(torch, _INSTALLED) != gpus:
            raise RuntimeError(f"this process already has {getattr(torch, _INSTALLED)} of them, not {gpus}")
        return
    setattr(torch, _INSTALLED, gpus)
    devices.install(gpus)
    for part in (
        cuda_api,
        tensor_api,
        legacy_types,
        storages,
        dlpack,
        generators,
        backward,
        data_parallel,
        distributed,
        compilation,
        children,
        threads,
    ):
        part.install()
    self_check.run()

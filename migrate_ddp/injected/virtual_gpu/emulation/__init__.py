"""Makes torch behave as if it had CUDA devices.

Tensors stay on the CPU. Each storage carries a tag with its virtual device (`tags`). A `TorchFunctionMode`
handles `device=` arguments, and a `TorchDispatchMode` checks each operator's inputs and tags its outputs.
"""

from __future__ import annotations

import torch

from . import (
    autograd,
    compilation,
    cuda_api,
    data_parallel,
    dlpack,
    driver,
    legacy_types,
    nccl,
    rng,
    self_check,
    storages,
    subprocesses,
    tensor_api,
    threads,
)

_INSTALLED = "_virtual_gpus"


def install(gpus: int) -> None:
    """Patches torch for the rest of this process's life."""
    # The package can be loaded under two names: its own, and its alias in the user's interpreter.
    if hasattr(torch, _INSTALLED):
        if getattr(torch, _INSTALLED) != gpus:
            raise RuntimeError(f"this process already has {getattr(torch, _INSTALLED)} of them, not {gpus}")
        return
    setattr(torch, _INSTALLED, gpus)
    driver.install(gpus)
    for part in (
        cuda_api,
        tensor_api,
        legacy_types,
        storages,
        dlpack,
        rng,
        autograd,
        data_parallel,
        nccl,
        compilation,
        subprocesses,
        threads,
    ):
        part.install()
    self_check.run()

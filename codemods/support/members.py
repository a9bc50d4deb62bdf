"""A model's layers and tensors. They are listed and copied at every step, so both must be quick."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .job import rank


class _Members:
    def __init__(self, module: nn.Module) -> None:
        found: dict[int, Any] = {}
        pending: list[Any] = [module]
        while pending:
            layer = pending.pop()
            if layer is not None and id(layer) not in found:
                found[id(layer)] = layer
                if layer._modules:
                    pending += reversed(layer._modules.values())
        self.layers = list(found.values())
        self.parameters = _tensors_of([layer._parameters for layer in self.layers])
        self.buffers = _tensors_of([layer._buffers for layer in self.layers])

    def trainable(self) -> list[torch.Tensor]:
        tensors = self.parameters + self.buffers if torch.is_grad_enabled() else []
        return [tensor for tensor in tensors if tensor.requires_grad]

    def copy(self, stand_ins: dict[int, torch.Tensor]) -> nn.Module:
        """A replica: what forward() assigns to it is lost, as under DataParallel."""
        copies = {id(layer): _shallow_copy(layer) for layer in self.layers}
        follows = rank() != 0
        for layer, twin in zip(self.layers, copies.values()):
            for name, child in layer._modules.items():
                twin._modules[name] = copies.get(id(child))
            for name, buffer in layer._buffers.items():
                # Rank 0's buffers overwrite the others' before backward, which BatchNorm alone does not mind.
                private = follows and not isinstance(layer, nn.modules.batchnorm._BatchNorm)
                own = buffer.clone() if private and buffer is not None else buffer
                twin._buffers[name] = stand_ins.get(id(buffer), own)
            weights = twin.__dict__["_former_parameters"] = {}
            for name, parameter in layer._parameters.items():
                twin._parameters[name] = weights[name] = stand_ins.get(id(parameter), parameter)
        replica: nn.Module = copies[id(self.layers[0])]
        return replica


def _tensors_of(tables: list[Any]) -> list[torch.Tensor]:
    return list({id(t): t for table in tables if table for t in table.values() if t is not None}.values())


def _shallow_copy(layer: Any) -> Any:
    if type(layer)._replicate_for_data_parallel is not nn.Module._replicate_for_data_parallel:
        return layer._replicate_for_data_parallel()
    twin = layer.__new__(type(layer))  # what that method does, without four slow calls of __setattr__
    state = {**vars(layer), "_parameters": {}, "_buffers": {}, "_modules": {}, "_is_replica": True}
    object.__setattr__(twin, "__dict__", state)
    return twin

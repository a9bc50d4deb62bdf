"""What nn.Module answers wrongly on a replica, or from behind a wrapper."""

from __future__ import annotations

from collections import OrderedDict, namedtuple
from itertools import chain
from typing import Any, Iterator

import torch
from torch import nn

from .buffers import _substituted


def named_parameters(
    module: Any, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
) -> Iterator[tuple[str, Any]]:
    """`module.named_parameters()`, which is empty on a DataParallel replica."""
    members: Iterator[tuple[str, Any]] = module._named_members(
        lambda layer: (vars(layer).get("_former_parameters") or layer._parameters).items(),
        prefix=prefix,
        recurse=recurse,
        remove_duplicate=remove_duplicate,
    )
    return members


def parameters(module: Any, recurse: bool = True) -> Iterator[Any]:
    """`module.parameters()`, which is empty on a DataParallel replica."""
    return (parameter for _, parameter in named_parameters(module, recurse=recurse))


def state_dict(module: Any, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
    """`module.state_dict()`, which lacks the parameters on a DataParallel replica."""
    replicas = [layer for layer in module.modules() if "_former_parameters" in vars(layer)]
    emptied = [layer._parameters for layer in replicas]
    try:
        for layer in replicas:
            layer._parameters = layer._former_parameters
        state: dict[str, Any] = module.state_dict(prefix=prefix, keep_vars=keep_vars)
        return state
    finally:
        for layer, own in zip(replicas, emptied):
            layer._parameters = own


def device_of(module: nn.Module, otherwise: Any = None) -> Any:
    """The device that a replica runs on. For any other module, `otherwise` or that of its tensors."""
    on_replica = vars(module).get("_is_replica")
    if otherwise is not None and not on_replica:
        return otherwise
    for tensor in chain(parameters(module), module.buffers()):
        return tensor.device
    return torch.cuda.current_device() if on_replica and torch.cuda.is_available() else otherwise


def unwrap(model: Any) -> Any:
    """The model inside DataParallel or DistributedDataParallel, or the model itself."""
    while isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        model = model.module
    return model


def match_prefix(model: nn.Module, state: Any) -> Any:
    """A checkpoint with the wrapper's `module.` prefix added or removed, if that is what fits the model."""
    expected = set(model.state_dict())
    added = {key: f"module.{key}" for key in state}
    removed = {key: key[len("module.") :] if key.startswith("module.") else key for key in state}
    names = max(added, removed, key=lambda names: len(expected.intersection(names.values())))
    if len(expected.intersection(names.values())) <= len(expected.intersection(state)):
        return state
    return OrderedDict((names[key], value) for key, value in state.items())


_Copies = namedtuple("_Copies", "stacked")


def for_each_replica(model: Any, weights: Any) -> Any:
    """Marks an argument that each replica needs whole, where DataParallel would cut it up like a batch."""
    count = len(model.device_ids) if isinstance(model, nn.DataParallel) else 0
    return _Copies(_substituted(weights, lambda t: t.expand(count, *t.shape))) if count > 1 else weights


def received(weights: Any) -> Any:
    """This replica's copy of an argument that went through `for_each_replica`."""
    return _substituted(weights.stacked, lambda t: t[0]) if isinstance(weights, _Copies) else weights

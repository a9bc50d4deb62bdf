"""Traces a device mismatch on a replica to the attribute that holds the tensor."""

from __future__ import annotations

import functools
import traceback
from collections import deque
from typing import Any, Iterator

import torch
from torch import nn

_REGISTERED = ("_parameters", "_buffers", "_modules", "_former_parameters")


def culprit(error: BaseException) -> str:
    """Call this on the replica's thread. Empty if no attribute that the failing code names is to blame."""
    if not isinstance(error, RuntimeError) or not torch.cuda.is_initialized():
        return ""
    if not any(word in str(error) for word in ("device", "should be the same")):
        return ""
    here = torch.device("cuda", torch.cuda.current_device())
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    in_use = {id(tensor) for frame in frames for _, tensor in _held(list(frame.f_locals.values()), "", 2)}
    suspects = []
    for frame in reversed(frames):
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and vars(owner).get("_is_replica"):
            for name in [name for name in frame.f_code.co_names if name in vars(owner)]:
                for path, tensor in _held(vars(owner)[name], name, 4) if name not in _REGISTERED else ():
                    if tensor.device != here and (tensor.is_cuda or tensor.dim()):
                        place = f"{type(owner).__name__}.{path} is on {tensor.device}"
                        suspects.append((id(tensor) not in in_use, place))
    if not suspects:
        return ""
    return f"{min(suspects, key=lambda suspect: suspect[0])[1]}, and the replica on {here}"


def _held(value: Any, path: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, nn.Module):
        for name, tensor in (*value.named_parameters(), *value.named_buffers()):
            yield f"{path}.{name}", tensor
    elif depth:
        for step, part in _parts(value):
            yield from _held(part, path + step, depth - 1)


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, (list, tuple, deque)):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, functools.partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if isinstance(getattr(value, "__self__", None), nn.Module):
        return [(".__self__", value.__self__)]
    return [] if callable(value) else [(f".{n}", item) for n, item in getattr(value, "__dict__", {}).items()]

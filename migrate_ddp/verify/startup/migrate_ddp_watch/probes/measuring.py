"""What a class computes on one device, and whether a replica on another computes the same."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import nn

from ..sketches import sketch, tensors_in
from ..strays import culprit
from .trials import FAILURES, Trial, describe, moved, seed, time_limit


def _outputs(module: nn.Module, caller: nn.Module, args: Any, kwargs: Any, device: str) -> dict[str, Any]:
    """The sketches of what `caller` returns, and of the gradients that reach `module` from that."""
    seed()
    result = caller(*moved(args, device), **moved(kwargs, device))
    tensors = [torch.tensor(float(result))] if isinstance(result, numbers.Real) else list(tensors_in(result))
    found = {f"output {index}": sketch(tensor) for index, tensor in enumerate(tensors)}
    losses = [(tensor.abs() + 1).square().sum() for tensor in tensors if tensor.requires_grad]
    if losses:
        torch.autograd.backward(losses)
    for name, parameter in nn.Module.named_parameters(module):
        if parameter.grad is not None:
            found[f"the gradient of {name}"] = sketch(parameter.grad)
    return found


def _on_device(trial: Trial, device: str) -> tuple[nn.Module, dict[str, Any]]:
    module, args, kwargs = trial.prepare(device)
    return module, _outputs(module, module, args, kwargs, device)


def _mismatch(expected: dict[str, Any], found: dict[str, Any]) -> str:
    """The name of the first result that differs."""
    largest = max((math.hypot(*it["values"]) for it in expected.values()), default=0)
    for name, it in expected.items():
        values = found[name]["values"] if name in found else [0.0] * len(it["values"])
        allowed = 1e-3 * (math.hypot(*it["values"]) + largest / 100)
        if len(values) != len(it["values"]) or math.dist(values, it["values"]) > allowed:
            return name
    return ""


def _replica_error(trial: Trial, is_repeatable: bool) -> str:
    """The replica gets the whole input, so that nothing depends on how a batch would be cut."""
    last = torch.cuda.device_count() - 1
    with torch.cuda.device(0):
        module, args, kwargs = trial.prepare("cuda:0")
        replica = nn.parallel.replicate(module, list(range(last + 1)))[last]
    with torch.cuda.device(last):
        try:
            found = _outputs(module, replica, args, kwargs, f"cuda:{last}")
        except FAILURES as error:
            cause = culprit(error)
            return f"{cause}. {describe(error)}" if cause else describe(error)
    if is_repeatable and (name := _mismatch(_on_device(trial, "cuda:0")[1], found)):
        return f"{name} differs from that on one device, with no error."
    return ""


def measure(trial: Trial) -> dict[str, Any]:
    try:
        with time_limit(120):
            module, outputs = _on_device(trial, trial.device)
            is_repeatable = not _mismatch(outputs, _on_device(trial, trial.device)[1])
    except FAILURES as error:
        return {"error": describe(error), "replica_error": ""}
    holds_wrapper = trial.device != "cpu" and any(isinstance(it, nn.DataParallel) for it in module.modules())
    try:
        with time_limit(120):
            replica_error = "" if holds_wrapper else _replica_error(trial, is_repeatable)
    except FAILURES as error:
        replica_error = describe(error)
    return {
        "error": "",
        "replica_error": replica_error,
        "holds_wrapper": holds_wrapper,
        "outputs": outputs if is_repeatable else None,
        "keys": list(module.state_dict()),
        "parameters": [name for name, _ in nn.Module.named_parameters(module)],
    }

"""What a class computes on one device, and as a replica on another."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import nn

from ..device_mismatch import culprit
from ..sketches import sketch, tensors_in
from .trials import FAILURES, Trial, describe, moved, seed, time_limit


def _outputs(module: nn.Module, caller: nn.Module, args: Any, kwargs: Any, device: str) -> dict[str, Any]:
    """Calls `caller`, runs a backward pass, and returns sketches of the outputs and `module`'s gradients."""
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


def _on_replica(trial: Trial) -> dict[str, Any]:
    """Runs a replica on the last GPU. It gets the whole input, so that scattering plays no part."""
    last = torch.cuda.device_count() - 1
    with torch.cuda.device(0):
        module, args, kwargs = trial.prepare("cuda:0")
        replica = nn.parallel.replicate(module, list(range(last + 1)))[last]
    with torch.cuda.device(last):
        try:
            found = _outputs(module, replica, args, kwargs, f"cuda:{last}")
        except FAILURES as error:
            cause = culprit(error)
            return {"replica_error": f"{cause}. {describe(error)}" if cause else describe(error)}
    return {"on_replica": found, "on_first_gpu": _on_device(trial, "cuda:0")[1]}


def measure(trial: Trial) -> dict[str, Any]:
    try:
        with time_limit(120):
            module, outputs = _on_device(trial, trial.device)
            repeat = _on_device(trial, trial.device)[1]
    except FAILURES as error:
        return {"error": describe(error), "replica_error": ""}
    holds_wrapper = trial.device != "cpu" and any(isinstance(it, nn.DataParallel) for it in module.modules())
    try:
        with time_limit(120):
            replica = {} if holds_wrapper else _on_replica(trial)
    except FAILURES as error:
        replica = {"replica_error": describe(error)}
    return {
        "error": "",
        "replica_error": "",
        **replica,
        "holds_wrapper": holds_wrapper,
        "outputs": outputs,
        "repeat": repeat,
        "keys": list(module.state_dict()),
        "parameters": [name for name, _ in nn.Module.named_parameters(module)],
    }

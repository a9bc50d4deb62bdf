"""Gives every sample the same random numbers in a model, so that they do not depend on how a batch is cut."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .randomness import generator_states, restore, seed_for
from .trace import Progress

_WITH_DROPOUT = r"scaled_dot_product_attention|multi_head_attention_forward|lstm|gru|rnn_(tanh|relu)"


def _uniform(name: str, shape: Any, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed_for((Progress.steps, name, tuple(shape))))
    return torch.rand(shape, generator=generator, device="cpu").clamp(min=1e-6).to(device)


def _dropout(name: str, input: Any, p: float = 0.5, training: bool = True, **options: Any) -> Any:
    """The mask is over the features, since the samples may lie along any other dimension."""
    if not options.get("train", training) or input.ndim < 2 or not 0 < p < 1:
        return input
    shape = input.shape[1:2] + (1,) * (input.ndim - 2) if name[-1] == "d" else input.shape[-1:]
    return input * (_uniform(name, shape, input.device) >= p) / (1 - p)


def _values(name: str, result: Any, args: Any, kwargs: Any) -> Any:
    uniform = _uniform(name, result.shape[1:], result.device)
    given = [*args[1:], *(it for key, it in kwargs.items() if key != "generator")] if name[-1] == "_" else []
    if name.startswith("bernoulli"):
        return uniform < (args[0] if name == "bernoulli" else [*given, 0.5][0])
    first, second = given + [0, 1][len(given) :]
    if name.startswith(("randn", "normal")):
        return first + second * 2**0.5 * torch.erfinv(2 * uniform - 1)
    return first + (second - first) * uniform


class SameDraws(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if re.fullmatch(r"(feature_)?(alpha_)?dropout(\dd|_)?", name):
            return _dropout(name, *args, **kwargs)
        if re.fullmatch(_WITH_DROPOUT, name):  # fused, so that no mask can be put in
            args = [0.0 if isinstance(it, float) else it for it in args]
            kwargs = {key: 0.0 if key == "dropout_p" else it for key, it in kwargs.items()}
        if not re.fullmatch(r"randn?(_like)?|bernoulli_?|uniform_|normal_", name):
            return function(*args, **kwargs)
        before, result = generator_states(gpu=True), function(*args, **kwargs)
        restore(before)
        result.detach().copy_(_values(name, result, args, kwargs))
        return result

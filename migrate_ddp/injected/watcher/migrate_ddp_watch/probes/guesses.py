"""Guesses an argument's value from its name. Guesses are JSON, so both commits can be given the same ones."""

from __future__ import annotations

import ast
import io
import pickle
import re
from typing import Any, Callable, List

import torch
from torch import Tensor, nn

Guess = List[Any]
"""A kind and its details, such as ["literal", "0.1"] or ["tensor", [4, 3, 32, 32], "float"]."""

BATCH, SIZE = 4, 8
_SHAPES = [
    (3, 32, 32),
    (SIZE,),
    (SIZE, SIZE),
    (SIZE, 16, 16),
    (SIZE, 3, 16, 16),
    (1, 32, 32),
    (),
    (3, 224, 224),
]
_INTEGERS = [["tensor", [BATCH, *shape], "int64"] for shape in ((), (SIZE,), (32, 32), (16, 16))]
_KINDS = {
    "options": r"(^|_)(args|opts?|options|config|cfg|conf|hp|hparams|settings|kwargs)$",
    "flag": r"^(use|is|has|with|no|do|return)_|train|pretrained|bias|norm$|flag|verbose|_order$",
    "layer": r"encoder|decoder|backbone|classifier|model|module|net(work)?$|head$|layer$|block$|^fn$|base$",
    "layers": r"(encoder|decoder|module|net|head|block)s$|^layers$",
    "fraction": r"(^|_)(lr|p|eps|tau|temp|w)$|rate|drop|decay|momentum|alpha|beta|gamma|lambda|ratio|scale",
    "small": r"(^|_)(n|num)_?(steps?|layers?|blocks?|heads?|iters?)|depth|stride|groups|^k$|kernel",
    "labels": r"(^|_)(y|labels?|targets?|ids?|idx|index|indices|tokens?|lengths?)($|_)",
}


def _literals(*values: Any) -> list[Guess]:
    return [["literal", repr(value)] for value in values]


def for_argument(name: str, module: nn.Module | None, known: list[Guess]) -> list[Guess]:
    """Returns guesses for an argument, the likeliest first.

    `module` is None for a constructor's argument. `known` describes the outputs of other modules.
    """
    plain = _literals(SIZE, 3, 1, 2, 32, 0.1, False, True, [], [SIZE] * 4, [SIZE] * 2, None, "cuda", "")
    by_kind: dict[str, list[Guess]] = {
        "options": [["options"]],
        "flag": _literals("train" in name and "pre" not in name),
        "layer": [["layer", "flatten"], ["layer", "scale"]],
        "layers": [["list", [["layer", kind]] * 2] for kind in ("flatten", "scale")],
        "fraction": _literals(0.1),
        "small": _literals(2, 3, 1),
        "labels": _INTEGERS if module else [],
    }
    likely = [
        guess for kind, words in _KINDS.items() if re.search(words, name.lower()) for guess in by_kind[kind]
    ]
    tensors = [["tensor", [BATCH, *shape], "float"] for shape in (*_shapes_for(module), *_SHAPES)]
    others = [*by_kind["options"], *by_kind["layer"]]
    if module is None:
        return [*likely, *plain, *others, ["tensor", [SIZE], "float"], ["tensor", [SIZE, SIZE], "float"]]
    groups = [["list", [tensor] * count] for tensor in tensors[:3] for count in (2, 4)]
    groups += [["list", [group]] for group in groups]
    return [*likely, *tensors, *known, *_INTEGERS, *groups, *plain, *others]


def _shapes_for(module: nn.Module | None) -> list[tuple[int, ...]]:
    """Input shapes, without the batch dimension, that fit the module's first layers."""
    shapes: list[tuple[int, ...]] = []
    for layer in module.modules() if module else ():
        if isinstance(layer, nn.modules.conv._ConvNd):
            dimensions = len(layer.kernel_size)
            shapes += [
                (layer.in_channels, *[side] * dimensions) for side in (32, 28, 64)[: 1 if shapes else 3]
            ]
        elif isinstance(width := getattr(layer, "in_features", getattr(layer, "input_size", None)), int):
            shapes += [(width,), (SIZE, width)]
    return list(dict.fromkeys(shapes))[:5]


def like(value: Any) -> Guess:
    """Returns a guess for random tensors with the shapes and nesting of `value`."""
    if isinstance(value, Tensor):
        return ["tensor", list(value.shape), "float" if value.is_floating_point() else "int64"]
    if isinstance(value, (list, tuple)):
        return ["list", [like(item) for item in value]]
    return _literals(None)[0]


class StandIn(nn.Module):
    """A small layer for an argument such as `encoder`. It accepts any further arguments."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.weight = nn.Parameter(torch.randn(SIZE, SIZE) / 2)

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        if self.kind == "scale":
            return x * self.weight.mean().exp()
        return x.flatten(1).repeat(1, SIZE)[:, :SIZE] @ self.weight


class _Options(dict):  # type: ignore[type-arg]
    """Stands in for a config dict or an argparse namespace, and guesses each entry on first use."""

    def __init__(self, ask: Callable[[str], Any]) -> None:
        vars(self)["_ask"] = ask

    def __missing__(self, key: Any) -> Any:
        return self.setdefault(key, self._ask(str(key)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


def build(guess: Guess, ask: Callable[[str], Any]) -> Any:
    """Builds the value of a guess. `ask` supplies the entries of a config object."""
    kind, *details = guess
    if kind == "literal":
        return ast.literal_eval(details[0])
    if kind == "tensor":
        return torch.randn(details[0]) if details[1] == "float" else torch.randint(2, details[0])
    if kind == "list":
        return [build(item, ask) for item in details[0]]
    if kind == "layer":
        return StandIn(details[0])
    if kind == "options":
        return _Options(ask)
    path, stage, name = details
    with open(path, "rb") as file:
        return torch.load(io.BytesIO(pickle.load(file)[stage][name]), "cpu", weights_only=False)

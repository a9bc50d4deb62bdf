"""Records what goes into each checkpoint, which only the program's own interpreter could read back."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any, Iterator

import torch

from ..hooks import Function, wrap
from ..sketches import is_readable, sketch
from . import trace

_MOST_ITEMS = 5000
# Numbers that a conversion or the clock changes.
_UNSTEADY = re.compile(
    "rng|random|seed|time|date|stamp|elapsed|duration|rank|world|gpu|device|worker|batch_?size|port|pid", re.I
)


def install() -> None:
    wrap(torch, "save", _save)


def _save(save: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    save(obj, f, *args, **kwargs)
    if isinstance(f, (str, os.PathLike)):
        trace.note_written(f)  # torch opens it in C++, where no audit hook hears of it
    path = f if isinstance(f, (str, os.PathLike)) else getattr(f, "name", None)
    if isinstance(path, (str, os.PathLike)) and trace.in_program():
        contents = dict(_contents(obj, ""))
        trace.write("save", path=os.path.abspath(path), step=trace.Progress.steps, contents=contents)


def _contents(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.nn.Module):
        yield f"{path}/<pickled {type(value).__name__}>".lstrip("/"), None
        value = value.state_dict()
    if isinstance(value, (dict, list, tuple)) and len(value) <= _MOST_ITEMS:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _contents(item, f"{path}/{key}" if path else str(key))
    elif isinstance(value, (dict, list, tuple)):
        yield path, sketch(torch.tensor(len(value), device="cpu"))
    elif _UNSTEADY.search(path) and not (is_readable(value) and value.ndim and value.is_floating_point()):
        yield path, None
    else:
        yield path, sketch(tensor) if is_readable(tensor := _as_tensor(value)) else None


def _as_tensor(value: Any) -> Any:
    if isinstance(value, (int, float)) or type(value).__module__ == "numpy":
        with suppress(TypeError, RuntimeError, ValueError):  # an array of strings, or a huge seed
            return torch.tensor(
                value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu"
            )
    return value

"""Records what goes into each checkpoint, which only the program's own interpreter could read back."""

from __future__ import annotations

import os
from typing import Any, Iterator

import torch

from ..hooks import Function, wrap
from ..sketches import is_readable, sketch
from . import trace

_MOST_ITEMS = 5000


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
    elif is_readable(value):
        yield path, sketch(value)
    else:
        yield path, None

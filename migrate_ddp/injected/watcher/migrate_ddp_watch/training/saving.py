"""Records what goes into each checkpoint, which ones are loaded, and the script's option for resuming."""

from __future__ import annotations

import argparse
import gc
import hashlib
import os
import pickletools
import re
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator

import torch

from ..hooks import Function, wrap
from ..sandbox import note_checkpoint
from ..sketches import is_readable, sketch
from . import trace

_MOST_ITEMS = 5000
# Numbers that a conversion or the clock changes.
_UNSTEADY = re.compile(
    "rng|random|seed|time|date|stamp|elapsed|duration|rank|world|gpu|device|worker|batch_?size|port|pid", re.I
)
_RESUME_OPTION = re.compile(
    r"--?(resume([-_](from|path|file|checkpoint|ckpt|from[-_]checkpoint|train(ing)?))?"
    r"|continue[-_](from|train(ing)?)|restore[-_](from|path|ckpt))"
)


def install() -> None:
    wrap(torch, "save", _save)
    wrap(torch, "load", _load)
    # A script may parse its arguments before it imports torch.
    for parser in (it for it in gc.get_objects() if issubclass(type(it), argparse.ArgumentParser)):
        _note_resume_option(parser)
    wrap(argparse.ArgumentParser, "parse_known_args", _parse)


def _parse(parse: Function, parser: argparse.ArgumentParser, /, *args: Any, **kwargs: Any) -> Any:
    _note_resume_option(parser)
    return parse(parser, *args, **kwargs)


def _note_resume_option(parser: argparse.ArgumentParser) -> None:
    for action in getattr(parser, "_actions", ()):
        is_given = any(word.partition("=")[0] in action.option_strings for word in sys.argv)
        is_flag = action.nargs == 0 and not action.default
        takes_path = action.nargs in (None, "?") and action.type in (None, str, Path) and not action.choices
        for name in filter(_RESUME_OPTION.fullmatch, action.option_strings):
            if (is_flag or takes_path) and not is_given:
                trace.fact("resume option", name=name, takes_path=takes_path)


def _load(load: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
    if path := _path_of(f):
        trace.fact("load", path=path)
    return load(f, *args, **kwargs)


def _path_of(f: Any) -> str:
    """Empty for a file in memory."""
    path = f if isinstance(f, (str, os.PathLike)) else getattr(f, "name", None)
    return os.path.abspath(path) if isinstance(path, (str, os.PathLike)) else ""


def _save(save: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    save(obj, f, *args, **kwargs)
    if isinstance(f, (str, os.PathLike)):
        trace.note_written(f)  # torch opens it in C++, where no audit hook hears of it
    if (path := _path_of(f)) and trace.in_program():
        contents = dict(_contents(obj, ""))
        trace.write("save", path=path, step=trace.Progress.steps, contents=contents, **_pickle_in(path))
        note_checkpoint()


def _pickle_in(path: str) -> dict[str, Any]:
    """A digest of all but the tensors' values, and the classes that loading must import."""
    with suppress(OSError, ValueError, StopIteration, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        names = {str(name) for operation, name, _ in pickletools.genops(data) if operation.name == "GLOBAL"}
        classes = sorted(name.replace(" ", ".") for name in names)
        return {"pickle": hashlib.sha256(data).hexdigest(), "classes": classes}
    return {"pickle": "", "classes": []}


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

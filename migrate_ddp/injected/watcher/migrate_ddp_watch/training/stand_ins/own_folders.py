"""A project's own version of `ImageFolder`: a data set that lists a folder for the images in it."""

from __future__ import annotations

import linecache
import os
import re
import sys
import traceback
from contextlib import suppress
from typing import Any

from ...hooks import Function, wrap
from .. import trace
from ..own_files import as_written, is_own
from .folders import image_files


def install() -> None:
    sys.addaudithook(_audit)
    for name in ("isdir", "exists"):
        wrap(os.path, name, _test)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("os.listdir", "os.scandir"):
        _provide(arguments[0])


def _test(test: Function, *args: Any, **kwargs: Any) -> Any:
    """Only under `assert`. Any other test may be a choice between layouts."""
    caller = sys._getframe(2)
    file = caller.f_code.co_filename
    is_asserted = is_own(file) and "assert " in linecache.getline(file, caller.f_lineno)
    if not (args and is_asserted) or os.path.splitext(str(args[0]))[1]:
        return test(*args, **kwargs)
    _provide(args[0])
    # A function that builds a Dataset may test the folder above those that the Dataset lists.
    return test(*args, **kwargs) or any(
        _is_for_images(caller.f_globals.get(it)) for it in caller.f_code.co_names
    )


def _is_for_images(kind: Any) -> bool:
    """Whether this is a Dataset of the project whose file names PNG files."""
    dataset = getattr(sys.modules.get("torch.utils.data"), "Dataset", None)
    is_dataset = dataset and isinstance(kind, type) and issubclass(kind, dataset)
    return bool(is_dataset) and _names_images(
        getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    )


def _names_images(file: str) -> bool:
    return is_own(file) and bool(re.search(r"png['\"]", "".join(linecache.getlines(file))))


def _provide(folder: Any) -> None:
    if not isinstance(folder, (str, os.PathLike)) or os.path.lexists(folder) or not _is_wanted_for_images():
        return
    # Only in the run's own copy of the project, never through a link into the user's files.
    path = os.path.realpath(os.fsdecode(folder))
    if path.startswith(trace.REQUEST["project"] + os.sep):
        images = os.path.dirname(image_files(256)[0])
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with suppress(FileExistsError):  # another rank was first
            os.symlink(images, path)
        trace.fact("stand-in", what=f"random images in {as_written(path)}", folder=as_written(path))


def _is_wanted_for_images() -> bool:
    """Whether a Dataset is being built, and the project's code that asks names PNG files."""
    dataset = getattr(sys.modules.get("torch.utils.data"), "Dataset", None)
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    own = [frame for frame in frames if is_own(frame.f_code.co_filename)]
    if not (own and dataset and "PIL.Image" in sys.modules):
        return False
    is_building = any(
        it.f_code.co_name == "__init__" and isinstance(it.f_locals.get("self"), dataset) for it in own
    )
    return is_building and _names_images(own[0].f_code.co_filename)

"""Temporary files and folders, which must have the same name on every rank because rank 0 fills them."""

from __future__ import annotations

import os
import tempfile
from typing import Any, Callable

from .effects import _run_alone, once, same
from .files import _File
from .job import _in_lockstep, rank


class _TemporaryFolder:
    def __init__(self, folder: Any, name: str) -> None:
        self._folder, self.name = folder, name

    def cleanup(self) -> None:
        once(lambda: self._folder.cleanup())

    def __enter__(self) -> str:
        return self.name

    def __exit__(self, failure: Any, *_: Any) -> None:
        if failure is None:
            self.cleanup()


class _TemporaryFile(_File):
    def flush(self) -> None:
        once(self._file.flush)

    def close(self) -> None:
        once(self._file.close)


def temporary(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """tempfile's TemporaryDirectory, NamedTemporaryFile or mkstemp, made once for all ranks."""
    if not _in_lockstep():
        return create(*args, **kwargs)
    made = _run_alone(rank() == 0, lambda: create(*args, **kwargs))
    if create is tempfile.mkstemp:
        name = same(made and made[1])
        return made or (os.open(os.devnull, os.O_RDWR), name)
    name = same(made and made.name)
    if create is tempfile.TemporaryDirectory:
        return _TemporaryFolder(made, name)
    private = made or create(*args, **{**kwargs, "dir": None, "delete": True})
    return _TemporaryFile(private, name, lambda: None)

"""Files that rank 0 writes and every rank may read."""

from __future__ import annotations

import atexit
import builtins
import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Callable, Iterator

from .checkpoints import _replacing
from .effects import _run_alone, barrier, once
from .exchange import _exchange
from .job import _in_lockstep, _Job, _own_error, is_distributed, rank


class _File:
    """An open file that calls `finish` after it has been closed."""

    def __init__(self, file: Any, name: Any, finish: Callable[[], Any]) -> None:
        vars(self).update(_file=file, _finish=[finish], name=name)

    def close(self) -> None:
        try:
            self._file.close()
        except OSError as error:
            self._fail(error)
            raise
        if self._finish:
            self._finish.pop()()

    def _fail(self, error: Any) -> None:
        """The other ranks get an error of the disk. Any other may be this rank's alone, so nobody waits."""
        finish = self._finish.pop() if self._finish else None
        if finish is barrier and isinstance(error, OSError) and error is _own_error() and _in_lockstep():
            _exchange("a file", error=error)

    def __enter__(self) -> _File:
        return self

    def __exit__(self, _: Any, error: Any, traceback: Any) -> None:
        try:
            if error is not None:
                self._fail(error)
        finally:
            with suppress(*(OSError,) if error else ()):  # the disk is still full
                self.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __iter__(self) -> Any:
        return iter(self._file)


class _Store(_File):
    def __contains__(self, key: Any) -> bool:
        return key in self._file

    def __getitem__(self, key: Any) -> Any:
        return self._file[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._file[key] = value


def scratch_path(path: Any) -> Any:
    """`path` on rank 0. On the other ranks a path of the same name that is deleted at exit."""
    barrier()  # or a slow rank could find the file where rank 0 found none
    return _scratch(path)


def _scratch(path: Any) -> Any:
    if rank() == 0 or _Job.mode == "one rank" or not isinstance(path, (str, os.PathLike)):
        return path
    folder = tempfile.mkdtemp(prefix="ddp-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return os.path.join(folder, os.path.basename(path))


def _open_on_rank_zero(path: Any, real: Any, stand_in: Any, kind: Any = _File) -> Any:
    if not _in_lockstep():
        return real() if rank() == 0 or _Job.mode == "one rank" else stand_in()
    file = _run_alone(rank() == 0, real)
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    return kind(file if rank() == 0 else stand_in(), name, barrier)


def _scratch_copy(path: Any) -> Any:
    copy = _scratch(path)
    with suppress(OSError, TypeError):
        shutil.copyfile(path, copy)
    return copy


def open_once(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    """open(), where only rank 0's writes reach the file. It is complete on all ranks once it is closed."""
    if not set(mode) & set("wax+") or not isinstance(file, (str, bytes, os.PathLike)):
        return builtins.open(file, mode, *args, **kwargs)

    def stand_in() -> Any:
        return builtins.open(
            _scratch_copy(file) if "+" in mode else os.devnull, mode.replace("x", "w"), *args, **kwargs
        )

    return _open_on_rank_zero(file, lambda: builtins.open(file, mode, *args, **kwargs), stand_in)


@contextmanager
def open_checkpoint(file: Any, mode: str = "wb") -> Iterator[Any]:
    """Like open_once. Whatever interrupts the block, the file is the whole old one or the whole new one."""
    with ExitStack() as drafts:
        is_path = is_distributed() and isinstance(file, (str, os.PathLike))
        draft = drafts.enter_context(_replacing(file)) if is_path and rank() == 0 else file
        with open_once(draft, mode) as opened:
            yield opened
    barrier()


def open_with(opener: Callable[..., Any], path: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Like open_once, for any other way to open a file for writing: h5py.File, gzip.open and the like."""
    mode = str(kwargs.get("mode", args[0] if args else ""))
    return _open_on_rank_zero(
        path,
        lambda: opener(path, *args, **kwargs),
        lambda: opener(_scratch_copy(path) if mode[:1] in ("r", "a") else _scratch(path), *args, **kwargs),
        _Store,
    )


def _draft_of(path: Any) -> str:
    folder = tempfile.mkdtemp(prefix=".ddp-", dir=os.path.dirname(path) or ".")
    return os.path.join(folder, os.path.basename(path))


def _publish(draft: str) -> None:
    folder = os.path.dirname(draft)
    for name in os.listdir(folder):  # the writer may have added a suffix
        os.replace(os.path.join(folder, name), os.path.join(os.path.dirname(folder), name))
    os.rmdir(folder)


def write_atomically(path: Any, write: Callable[[Any], Any]) -> Any:
    """For datasets, which cannot wait for other ranks: `path` appears whole, whichever rank is first."""
    if _in_lockstep():
        return once(write, path)
    if not is_distributed() or not isinstance(path, (str, os.PathLike)):
        return write(path)
    draft = _draft_of(path)
    result = write(draft if isinstance(path, str) else type(path)(draft))  # type: ignore[call-arg]
    _publish(draft)
    return result


def open_atomically(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    """open() for datasets: a new file appears whole when it is closed, and only rank 0 appends."""
    if not is_distributed() or _in_lockstep() or "w" not in mode:
        return open_once(file, mode, *args, **kwargs)
    draft = _draft_of(file)
    return _DraftFile(builtins.open(draft, mode, *args, **kwargs), file, lambda: _publish(draft))


class _DraftFile(_File):
    def __del__(self) -> None:
        self.close()


def on_any_rank(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For datasets: makes or removes a path without minding that another rank has just done so."""
    if _in_lockstep():
        return once(function, *args, **kwargs)
    with suppress(*((FileExistsError, FileNotFoundError) if is_distributed() else ())):
        return function(*args, **kwargs)

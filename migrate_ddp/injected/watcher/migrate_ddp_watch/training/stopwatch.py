"""A clock that stands still while the watcher works, so that it times the program alone."""

from __future__ import annotations

import time
from contextlib import contextmanager
from typing import Iterator

import torch


class _Pauses:
    seconds = 0.0
    since: float | None = None


def read() -> float:
    return (_Pauses.since or time.perf_counter()) - _Pauses.seconds


@contextmanager
def paused() -> Iterator[None]:
    if _Pauses.since is not None:
        yield
        return
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # what the program has queued is the program's time
    _Pauses.since = began = time.perf_counter()
    try:
        yield
    finally:
        _Pauses.seconds, _Pauses.since = _Pauses.seconds + time.perf_counter() - began, None

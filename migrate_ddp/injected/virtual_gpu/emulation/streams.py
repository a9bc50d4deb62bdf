"""Streams and events. Virtual GPUs compute at once, so there is never anything to wait for."""

from __future__ import annotations

import functools
import threading
import time
from typing import Any

from . import driver
from .driver import TORCH_DEVICES


class Event:
    def __init__(self, *args: object, **options: object) -> None:
        self._recorded_at = 0.0

    def record(self, stream: Stream | None = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        return (end_event._recorded_at - self._recorded_at) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Stream:
    cuda_stream = stream_id = priority = 0

    def __init__(self, device: Any = None, *args: object, **options: object) -> None:
        index = driver.resolve("cuda" if device is None else device)
        self.device_index = driver.CPU if index is None else index
        self.device = TORCH_DEVICES[self.device_index]
        self._entered = threading.local()

    def __enter__(self) -> Stream:
        vars(self._entered).setdefault("outer_devices", []).append(driver.thread.current)
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        driver.thread.current = self._entered.outer_devices.pop()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_stream(self, stream: Stream) -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def synchronize(self) -> None:
        pass


def set_stream(stream: Stream | None) -> None:
    """Selecting a stream also selects its device."""
    if stream is not None and stream.device_index >= 0:
        driver.thread.current = stream.device_index


def default_stream(device: Any = None) -> Stream:
    return _default_stream(driver.resolve_gpu(device))


@functools.lru_cache(maxsize=None)
def _default_stream(index: int) -> Stream:
    return Stream(index)

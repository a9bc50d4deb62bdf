"""Loader workers that start only when they are needed."""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import Any

import torch


class _DormantWorker:
    """As much of a process as torch's iterator uses."""

    def __init__(self, process: Any) -> None:
        self.process, self.pid = process, os.getpid()

    def start(self) -> None:
        pass

    def join(self, timeout: float) -> None:
        pass

    def is_alive(self) -> bool:
        return False

    def wake(self) -> Any:
        self.process.daemon = True
        self.process.start()
        return self.process


class _WithDormantWorkers:
    """A loader, as torch's iterator must see it in order to start no process."""

    def __init__(self, loader: Any) -> None:
        self._loader, real = loader, loader.multiprocessing_context or torch.multiprocessing
        self.multiprocessing_context = SimpleNamespace(
            Queue=real.Queue,
            Event=real.Event,
            Process=lambda **options: _DormantWorker(real.Process(**options)),
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

"""Installs the emulation when torch is imported, so that a program without torch starts at full speed."""

from __future__ import annotations

import atexit
import importlib
import os
import sys

from . import COUNT_VARIABLE, OLDEST_TORCH, is_older
from .patching import after_import

REFUSAL_EXIT_CODE = 2


class VirtualGpuError(RuntimeError):
    """This torch cannot be given virtual GPUs."""


def activate() -> None:
    """Gives this process the number of virtual GPUs that its environment asks for."""
    if not os.environ.get(COUNT_VARIABLE):
        return
    gpus = int(os.environ[COUNT_VARIABLE])
    after_import("torch", lambda: _install(gpus))


def _install(gpus: int) -> None:
    version = getattr(sys.modules["torch"], "__version__", "of unknown version")
    try:
        if is_older(version, OLDEST_TORCH):
            raise RuntimeError(f"they need torch {OLDEST_TORCH} or later")
        importlib.import_module(".emulation", __package__).install(gpus)
    except Exception as cause:
        message = f"migrate-ddp: virtual GPUs do not work with torch {version}: {cause}"
        # The program may swallow the exception, skip its GPU code and report success.
        atexit.register(_exit_with_refusal, message)
        raise VirtualGpuError(message) from cause


def _exit_with_refusal(message: str) -> None:
    sys.stdout.flush()
    print(message, file=sys.stderr, flush=True)
    os._exit(REFUSAL_EXIT_CODE)

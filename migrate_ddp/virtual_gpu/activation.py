"""Installs the emulation as soon as torch is imported, so that other programs start at full speed."""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import os
import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import COUNT_VARIABLE

OLDEST_TORCH = (2, 4)
REFUSAL_EXIT_CODE = 2


class VirtualGpuError(RuntimeError):
    """This torch cannot be given virtual GPUs."""


def activate() -> None:
    """Give this process the number of virtual GPUs that its environment asks for."""
    if not os.environ.get(COUNT_VARIABLE):
        return
    gpus = int(os.environ[COUNT_VARIABLE])
    if "torch" in sys.modules:
        _install(sys.modules["torch"], gpus)
    else:
        sys.meta_path.insert(0, _AfterTorchImport(gpus))


class _AfterTorchImport:
    def __init__(self, gpus: int) -> None:
        self._gpus = gpus
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                _install(module, self._gpus)

            spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def _install(torch: ModuleType, gpus: int) -> None:
    version = getattr(torch, "__version__", "of unknown version")
    try:
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
            raise RuntimeError("they need torch {}.{} or later".format(*OLDEST_TORCH))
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

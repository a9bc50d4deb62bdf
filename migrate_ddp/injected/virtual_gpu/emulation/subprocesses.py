"""Passes the virtual GPUs on to a child process even if its parent replaces PYTHONPATH."""

from __future__ import annotations

import os
import subprocess
from typing import Any

from .. import COUNT_VARIABLE, STARTUP_FOLDER, with_startup_folder
from ..patching import Function, wrap

_ENV_POSITION = 11


def install() -> None:
    wrap(subprocess.Popen, "__init__", _start_child)


def _start_child(start: Function, *args: Any, **kwargs: Any) -> None:
    variables = os.environ if kwargs.get("env") is None else kwargs["env"]
    python_path = os.fspath(variables.get("PYTHONPATH", ""))
    if COUNT_VARIABLE in variables and STARTUP_FOLDER not in python_path and len(args) <= _ENV_POSITION:
        kwargs["env"] = {**variables, "PYTHONPATH": with_startup_folder(python_path)}
    start(*args, **kwargs)

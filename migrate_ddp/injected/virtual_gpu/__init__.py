"""Virtual GPUs: N CUDA devices for an unmodified program on a machine that has none.

This package also runs in the user's interpreter, under another name. So it imports only the standard
library and torch, and its own modules only relatively.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import Mapping

COUNT_VARIABLE = "MIGRATE_DDP_VIRTUAL_GPUS"
USAGE_VARIABLE = "MIGRATE_DDP_VIRTUAL_GPU_USAGE"
"""Names a file. Each process appends a device's index when it first puts a tensor on that device."""
ROUNDING_VARIABLE = "MIGRATE_DDP_VIRTUAL_GPU_ROUNDING"
"""The largest relative error that each GPU adds to its products and convolutions."""

MAX_GPUS = 64
OLDEST_TORCH = "2.4"
STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def environment(gpus: int, base: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables `base`, changed so that a command and its children see `gpus` virtual GPUs."""
    if not 1 <= gpus <= MAX_GPUS:
        raise ValueError(f"The number of virtual GPUs must be between 1 and {MAX_GPUS}, not {gpus}.")
    rounding_size(base)  # A bad value is refused here, and not in the middle of the program.
    variables = dict(base)
    variables[COUNT_VARIABLE] = str(gpus)
    variables["PYTHONPATH"] = with_startup_folder(base.get("PYTHONPATH", ""))
    # An inherited value refers to the machine's real GPUs.
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    variables.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    return variables


def rounding_size(variables: Mapping[str, str]) -> float:
    setting = variables.get(ROUNDING_VARIABLE) or "0"
    with contextlib.suppress(ValueError):
        if 0 <= float(setting) < 1:
            return float(setting)
    raise ValueError(
        f"{ROUNDING_VARIABLE} must be a number from 0 to below 1, such as 1e-3, not {setting!r}."
    )


def is_older(version: str, other: str) -> bool:
    """Whether `version` is older than `other`, by major and minor number."""
    first, second = ([int(number) for number in re.findall(r"\d+", it)[:2]] for it in (version, other))
    return first < second


def with_startup_folder(python_path: str) -> str:
    """Moves or adds the folder of our `sitecustomize` to the front of a PYTHONPATH."""
    folders = python_path.split(os.pathsep) if python_path else []
    return os.pathsep.join([STARTUP_FOLDER, *(folder for folder in folders if folder != STARTUP_FOLDER)])

"""For a script that also has a distributed path of its own. Only one of the two is ever active."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

import torch.distributed as dist

from .job import is_distributed


def takes_own_path(*options: str) -> bool:
    """Whether the command has one of these options. `--name!=x` means any value but x.

    If it has, the helpers in this file no longer take torchrun's ranks for theirs.
    """
    given = [part for word in sys.argv[1:] for part in word.split("=", 1)]
    names = [word.lstrip("-").replace("-", "_") for word in given]
    for flag, _, off in (option.partition("!=") for option in options):
        places = [k for k, name in enumerate(names) if name == flag.lstrip("-").replace("-", "_")]
        places = [k for k in places if given[k].startswith("-") or f"{given[k]}=" in " ".join(sys.argv)]
        if places and given[places[-1] + 1 :][:1] != [off]:
            os.environ.pop("TORCHELASTIC_RUN_ID", None)
            return True
    return False


def has_own_group() -> bool:
    """torch.distributed.is_initialized(), not counting the process group that setup() starts."""
    return dist.is_initialized() and not is_distributed()


@functools.lru_cache(maxsize=None)
def _environ_without_ranks() -> dict[str, str]:
    return {name: it for name, it in os.environ.items() if not name.endswith(("RANK", "WORLD_SIZE"))}


def script_environ() -> Any:
    """os.environ, without torchrun's ranks if setup() has joined the job."""
    return _environ_without_ranks() if is_distributed() else os.environ

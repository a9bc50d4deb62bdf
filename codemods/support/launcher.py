"""How this process was started."""

from __future__ import annotations

import os
import sys
import zlib


def _started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "DDP_SUPPORT_JOINED" not in os.environ


def _becomes_a_rank() -> bool:
    return _started_by_torchrun()


def share_hash_seed(name: str = "__main__") -> None:
    """Restarts this rank, if need be, so that every rank iterates over a set in the same order."""
    if name == "__main__" and _started_by_torchrun() and os.getenv("PYTHONHASHSEED", "random") == "random":
        os.environ["PYTHONHASHSEED"] = str(zlib.crc32(os.environ["TORCHELASTIC_RUN_ID"].encode()))
        spec = sys.modules["__main__"].__spec__
        arguments = ["-u", *(["-m", spec.name] if spec else sys.argv[:1]), *sys.argv[1:]]
        os.execv(sys.executable, [sys.executable, *getattr(sys, "orig_argv", [None, *arguments])[1:]])

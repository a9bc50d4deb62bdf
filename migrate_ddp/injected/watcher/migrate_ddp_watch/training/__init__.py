"""Watches an unedited training script from inside its process: standard library and torch only."""

from __future__ import annotations

import importlib

from ..hooks import after_import
from . import absent, entropy, shortening, stand_ins, trace


def start() -> None:
    trace.start()
    entropy.install()
    shortening.shorten_options()
    absent.install()
    stand_ins.install()
    after_import("torch", _watch_torch)


def _watch_torch() -> None:
    for name in ("randomness", "loading", "models", "updates", "saving", "one_device", "shortening"):
        importlib.import_module(f".{name}", __name__).install()
    trace.expect_progress()

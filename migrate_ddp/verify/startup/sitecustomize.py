"""Starts in every Python process of a verification run, in the user's interpreter (Python 3.8 or later)."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _start_the_next_sitecustomize() -> None:
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if "MIGRATE_DDP_SANDBOX" in os.environ and "migrate_ddp_watch.sandbox" not in sys.modules:
    sandbox = import_module("migrate_ddp_watch.sandbox")
    try:
        _start_the_next_sitecustomize()
    finally:
        sandbox.enter()
    if "MIGRATE_DDP_CALLS" in os.environ:
        import_module("migrate_ddp_watch.hooks").after_import(
            "torch", lambda: import_module("migrate_ddp_watch.calls").install()
        )
    if "MIGRATE_DDP_PROGRAM" in os.environ:
        import_module("migrate_ddp_watch.training").start()

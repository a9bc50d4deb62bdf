"""Starts in every Python process of a verification run, in the user's interpreter (Python 3.8 or later)."""

import json
import os
import sys
from importlib import import_module

if "MIGRATE_DDP_SANDBOX" in os.environ and "migrate_ddp_watch.sandbox" not in sys.modules:
    hooks, sandbox = import_module("migrate_ddp_watch.hooks"), import_module("migrate_ddp_watch.sandbox")
    try:
        hooks.run_shadowed_sitecustomize(os.path.dirname(os.path.abspath(__file__)))
    finally:
        sandbox.enter()
    if "MIGRATE_DDP_CALLS" in os.environ:
        hooks.after_import("torch", lambda: import_module("migrate_ddp_watch.calls").install())
    has_real_gpus = json.loads(os.environ["MIGRATE_DDP_SANDBOX"])["real_gpus"]  # which fail in a forked child
    if "MIGRATE_DDP_WHOLE_BATCH" in os.environ and not has_real_gpus:
        hooks.after_import("torch", lambda: import_module("migrate_ddp_watch.whole_batch").install())
    if "MIGRATE_DDP_START" in os.environ and "TORCHELASTIC_RUN_ID" in os.environ:
        import_module("migrate_ddp_watch.starting").watch_rank()
    if "MIGRATE_DDP_PROGRAM" in os.environ:
        import_module("migrate_ddp_watch.training").start()

"""The virtual GPUs' ways to patch a library. Their `sitecustomize` runs first, also on real GPUs."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from migrate_ddp.injected.virtual_gpu.patching import (
        Function,
        after_import,
        run_shadowed_sitecustomize,
        wrap,
    )
else:
    from _migrate_ddp_virtual_gpu.patching import Function, after_import, run_shadowed_sitecustomize, wrap

__all__ = ["Function", "after_import", "run_shadowed_sitecustomize", "wrap"]

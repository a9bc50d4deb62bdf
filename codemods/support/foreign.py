"""PyTorch Geometric's and mmcv's subclasses of nn.DataParallel."""

from __future__ import annotations

import copyreg
import functools
from typing import Any

from .fallback import DataParallel
from .job import is_distributed, world_size


@functools.lru_cache(maxsize=None)
def _with_ranks(kind: Any) -> Any:
    """A subclass in which the methods that `kind` inherits from torch are those of DataParallel."""

    def reduce(self: Any, protocol: Any) -> Any:  # so that the file loads without this module
        return copyreg._reconstructor, (kind, object, None), DataParallel.__reduce_ex__(self, protocol)[2]  # type: ignore[attr-defined]

    return type(kind.__name__, (kind, DataParallel), {"__reduce_ex__": reduce})


def over_ranks(kind: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Another package's DataParallel. Under torchrun it divides batches as before, one part for each rank."""
    if not is_distributed():
        return kind(module, *args, **kwargs)
    listed = kwargs.get("device_ids", args[0] if args else None)
    if kind.__module__.startswith("mmcv") and listed is not None and len(listed) != world_size():
        # mmcv's collate has grouped the samples by GPU, and those of the other groups would be dropped.
        raise RuntimeError(
            f"The script asks for {len(listed)} GPUs. Ask for {world_size()}, one for each rank."
        )
    return _with_ranks(kind)(module, *args, **kwargs)

"""Gives an unseeded program the same random numbers, and the same unset memory, in every run.

Only rank 0 gets the original's seed. The other ranks get their own, as in a real job, so that a migration
that needs equal seeds by accident fails.
"""

from __future__ import annotations

import ctypes
import functools
import linecache
import os
import random
import sys
import time
from contextlib import suppress
from typing import Any

from ..hooks import Function, after_import, wrap
from .own_files import is_own
from .trace import RANK, REQUEST

SEED = 1_234_567 + 1000 * RANK
_CHOSEN = "MIGRATE_DDP_HASH_SEED_CHOSEN"


def install() -> None:
    random.seed(SEED)
    for owner in (random, random.Random):
        wrap(owner, "seed", _seed_python)
    wrap(os, "urandom", _urandom)
    for owner, name in ((time, "time"), (time, "time_ns"), (os, "getpid")):
        setattr(owner, name, _FixedForSeeds(getattr(owner, name), float if name == "time" else int))
    after_import("numpy.random", _hold_numpy)
    if RANK == 0:
        after_import("torch", _clear_new_tensors)
    is_ours = not REQUEST["keep_hash_seed"] and _CHOSEN not in os.environ
    if is_ours and os.environ.pop("PYTHONHASHSEED", ""):
        wrap(os, "execv", _restart)


def _restart(execute: Function, *args: Any) -> Any:
    """A program that restarts itself to give all ranks one hash seed gets the original's."""
    if "PYTHONHASHSEED" in os.environ:
        os.environ.update({"PYTHONHASHSEED": "0", _CHOSEN: "1"})
    else:
        os.environ["PYTHONHASHSEED"] = str(RANK)
    return execute(*args)


def _seed_python(seed: Function, *args: Any, **kwargs: Any) -> Any:
    given = [value for value in (*args, *kwargs.values()) if not isinstance(value, random.Random)]
    creator = sys._getframe(2).f_back
    for_file_names = creator is not None and creator.f_globals.get("__name__") == "tempfile"
    if all(value is None for value in given) and not for_file_names:
        return seed(*(value for value in args if value is not None), SEED)
    return seed(*args, **kwargs)


def _urandom(urandom: Function, size: int) -> Any:
    if is_own(sys._getframe(2).f_code.co_filename):
        return (SEED % 256**size).to_bytes(size, "big")
    return urandom(size)


class _FixedForSeeds:
    """Wraps a clock or `getpid`. It returns a constant to a line of the project that contains "seed"."""

    def __init__(self, read: Function, kind: type) -> None:
        self._read, self._kind = read, kind
        functools.update_wrapper(self, read)

    def __call__(self) -> Any:
        frame = sys._getframe().f_back
        file = frame.f_code.co_filename if frame else ""
        if frame and is_own(file) and "seed" in linecache.getline(file, frame.f_lineno).lower():
            return self._kind(SEED)
        return self._read()


def _clear_new_tensors() -> None:
    """torch.Tensor(n) holds whatever lay in memory, and a half-filled one often ends up in a checkpoint."""
    library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    with suppress(ValueError):  # a build that does not export its allocator's switch
        ctypes.c_bool.in_dll(library, "FLAGS_caffe2_cpu_allocator_do_zero_fill").value = True


def _hold_numpy() -> None:
    module: Any = sys.modules["numpy.random"]
    module.seed(SEED)
    module.bit_generator.randbits = lambda _bits: SEED
    wrap(module, "seed", lambda original, seed=None: original(SEED if seed is None else seed))

"""Replaces the functions of `torch.cuda` and `torch.accelerator`."""

from __future__ import annotations

import abc
import collections
import contextlib
import os
import sys
from typing import Any, NamedTuple
from uuid import UUID

import torch
from torch.cuda._utils import _get_device_index

from ..patching import after_import, replace, returning
from . import driver, streams

_MEMORY = 16 * 2**30


class DeviceProperties(NamedTuple):
    uuid: UUID
    name: str = "Virtual GPU"
    major: int = 8
    minor: int = 0
    total_memory: int = _MEMORY
    multi_processor_count: int = 80
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    gcnArchName: str = "Virtual GPU"


def install() -> None:
    _hide_real_gpus()
    _install_cuda()
    _install_accelerator()
    _install_streams()
    replace(torch.backends.cudnn, is_acceptable=returning(False))
    replace(torch.cuda.nccl, is_available=returning(False), version=returning((2, 27, 0)))
    # In a CUDA build that finds the toolkit, this import starts the driver.
    after_import("torch.utils.cpp_extension", lambda: driver.is_available())


def _hide_real_gpus() -> None:
    """Starts the real driver with no GPU visible. It reads CUDA_VISIBLE_DEVICES only this once."""
    if not torch.backends.cuda.is_built():
        return
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        if torch._C._cuda_getDeviceCount():
            raise RuntimeError("this process has already opened a real GPU")
    finally:
        del os.environ["CUDA_VISIBLE_DEVICES"]
        if setting is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = setting


def _install_cuda() -> None:
    replacements = {
        "is_available": lambda: driver.is_available(),
        "device_count": lambda: driver.count(),
        "_lazy_init": lambda: driver.initialize(),
        "is_initialized": driver.is_initialized,
        "_is_in_bad_fork": lambda: driver.process.forked_after_init,
        "current_device": lambda: driver.resolve_gpu(),
        "set_device": _set_device,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "get_device_properties": _properties,
        "can_device_access_peer": returning(True),
        "is_bf16_supported": returning(True),
        "is_current_stream_capturing": returning(False),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "default_stream": streams.default_stream,
        "current_stream": lambda device=None: streams.default_stream(device),
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "set_stream": streams.set_stream,
        "synchronize": _synchronize,
        "mem_get_info": returning((_MEMORY, _MEMORY)),
        "memory_stats": lambda device=None: collections.defaultdict(int),
        "memory_summary": returning("Virtual GPUs do not count memory."),
        "utilization": returning(0),
    }
    for name in (
        *("empty_cache", "ipc_collect", "set_per_process_memory_fraction"),
        *("reset_peak_memory_stats", "reset_accumulated_memory_stats"),
    ):
        replacements[name] = returning(None)
    # The submodules hold their own references.
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.graphs, torch.cuda.streams):
        replace(module, **{name: value for name, value in replacements.items() if hasattr(module, name)})
    replace(torch.cuda.nvtx, range_push=returning(0), range_pop=returning(0), mark=returning(None))


def _install_accelerator() -> None:
    replace(
        torch._C,
        _accelerator_getAccelerator=returning(torch.device("cuda")),
        _accelerator_deviceCount=lambda: driver.count(),
        _accelerator_getDeviceIndex=lambda: driver.resolve_gpu(),
        _accelerator_setDeviceIndex=lambda index: _set_device(index),
        _accelerator_exchangeDevice=lambda index: _exchange_device(index),
        _accelerator_maybeExchangeDevice=lambda index: _exchange_device(index),
        _accelerator_getStream=lambda index: streams.default_stream(index),
        _accelerator_setStream=lambda stream: streams.set_stream(stream),
        _accelerator_synchronizeDevice=returning(None),
        _accelerator_isAllocatorInitialized=returning(False),
        _accelerator_emptyHostCache=returning(None),
        _accelerator_resetPeakStats=returning(None),
        _accelerator_resetAccumulatedStats=returning(None),
        _accelerator_getMemoryInfo=returning((_MEMORY, _MEMORY)),
    )


def _install_streams() -> None:
    replace(torch, Stream=streams.Stream, Event=streams.Event)
    # In older releases dynamo, which every optimizer imports, requires these base classes.
    for name, kind in (("_StreamBase", streams.Stream), ("_EventBase", streams.Event)):
        base = getattr(sys.modules.get("torch._streambase"), name, None)
        if isinstance(base, abc.ABCMeta):
            base.register(kind)


def _set_device(device: Any) -> None:
    index = _get_device_index(device)
    if index >= 0:
        driver.thread.current = driver.resolve_gpu(index)


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    previous = driver.thread.current
    _set_device(index)
    return previous


def _properties(device: Any = None) -> DeviceProperties:
    index = driver.resolve_gpu(device)
    return DeviceProperties(driver.uuid_of(driver.visible()[index]))


def _synchronize(device: Any = None) -> None:
    driver.resolve_gpu(device)

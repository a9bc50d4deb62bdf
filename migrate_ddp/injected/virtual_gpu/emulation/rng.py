"""Gives each virtual GPU its own RNG state, separate from the CPU's."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any, Sequence

import torch
from torch._C import Generator as CpuGenerator

from ..patching import Function, replace, wrap
from . import driver
from .driver import CPU, TORCH_DEVICES, UNDECIDED

# Equal seeds give equal numbers on all GPUs, and other numbers on the CPU.
_GPU_SEED_MASK = 0x5DEECE66


class GpuGenerator(CpuGenerator):
    _device: torch.device

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def manual_seed(self, seed: int) -> GpuGenerator:
        super().manual_seed(seed ^ _GPU_SEED_MASK)
        return self

    def initial_seed(self) -> int:
        return super().initial_seed() ^ _GPU_SEED_MASK

    def seed(self) -> int:
        super().seed()
        return self.initial_seed()

    def __reduce__(self) -> Any:
        return torch.Generator, (self.device,), self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)


class _GeneratorType(type(CpuGenerator)):  # type: ignore[misc]
    def __call__(cls, device: Any = "cpu") -> Any:
        if cls is not torch.Generator:
            return super().__call__(device)
        index = driver.resolve(device)
        return CpuGenerator(device) if index is None or index == CPU else _new_gpu_generator(index)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, CpuGenerator) if cls is torch.Generator else super().__instancecheck__(value)


_defaults: list[GpuGenerator] = []
# An operator gets a new Python object for its generator, so GPU generators are known by their address.
_gpu_generators: weakref.WeakValueDictionary[int, GpuGenerator] = weakref.WeakValueDictionary()
# Guards the CPU's generator, into which `draw` temporarily loads a GPU's state.
_lock = threading.RLock()


def install() -> None:
    _defaults.extend(_new_gpu_generator(index) for index in range(driver.process.gpus))
    for generator in _defaults:
        generator.seed()
    replace(torch, Generator=_GeneratorType("Generator", (CpuGenerator,), {"__module__": "torch"}))
    replace(torch.cuda, default_generators=tuple(_defaults))
    # The originals would initialise CUDA or defer their work. The other functions there run unchanged.
    replace(
        torch.cuda.random, _lazy_call=lambda call, **_: call(), current_device=lambda: driver.thread.current
    )
    for module in (torch.cuda, torch.cuda.random):
        replace(module, manual_seed_all=_manual_seed_all, seed_all=_seed_all)
    for name in ("get_rng_state", "set_rng_state", "manual_seed", "seed", "initial_seed"):
        wrap(torch.random, name, _locked)
        setattr(torch, name, getattr(torch.random, name))
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _new_gpu_generator(index: int) -> GpuGenerator:
    generator = GpuGenerator()
    generator._device = TORCH_DEVICES[index]
    _gpu_generators[generator._cdata] = generator  # type: ignore[attr-defined]
    return generator


def _manual_seed_all(seed: int) -> None:
    for generator in _defaults:
        generator.manual_seed(int(seed))


def _seed_all() -> None:
    _manual_seed_all(_defaults[0].seed())


def _locked(function: Function, *args: Any, **kwargs: Any) -> Any:
    with _lock:
        return function(*args, **kwargs)


def draw(operator: Function, args: Sequence[Any], kwargs: dict[str, Any], device: int) -> Any:
    """Runs a random operator with the RNG state of `device`, unless it was given a generator."""
    given = next((value for value in (*args, *kwargs.values()) if isinstance(value, CpuGenerator)), None)
    if given is not None:
        _check_device(given, device)
        return operator(*args, **kwargs)
    with _lock:
        if device < 0:
            return operator(*args, **kwargs)
        # Not every random operator takes a generator, but all fall back on the CPU's.
        cpu, gpu = torch.default_generator, _defaults[device]
        cpu_state = cpu.get_state()
        cpu.set_state(gpu.get_state())
        try:
            return operator(*args, **kwargs)
        finally:
            gpu.set_state(cpu.get_state())
            cpu.set_state(cpu_state)


def _check_device(generator: Any, device: int) -> None:
    generator = _gpu_generators.get(generator._cdata, generator)
    if device != UNDECIDED and generator.device.type != TORCH_DEVICES[device].type:
        raise RuntimeError(
            f"Expected a '{TORCH_DEVICES[device].type}' device type for generator "
            f"but found '{generator.device.type}'"
        )

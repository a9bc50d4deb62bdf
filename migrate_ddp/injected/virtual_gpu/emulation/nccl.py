"""Process groups that ask for NCCL run over gloo, under NCCL's rules on devices."""

from __future__ import annotations

import inspect
import socket
from typing import Any, Sequence

import torch
import torch.distributed as dist

from ..patching import Function, replace, returning, wrap
from . import driver
from .driver import CPU, UNDECIDED
from .tags import read_tag, tensors_in

_NCCL_AND_GLOO = "cpu:gloo,cuda:nccl"
_NCCL_IGNORES_SHAPES = {"c10d::_allgather_base_", "c10d::_reduce_scatter_base_"}


class _NcclGroup:
    def __init__(self, group: Any, backend: str, generation: int) -> None:
        self.backend = backend
        self.accepts_cpu = "gloo" in backend
        self._rank = group.rank()
        self._store = dist.distributed_c10d._get_process_group_store(group)
        self._generation = generation
        self._claimed: set[int] = set()

    def claim(self, device: int) -> None:
        """Raises NCCL's error if another rank already uses this GPU. It does not wait, which could hang."""
        if device in self._claimed:
            return
        index = driver.visible()[device]
        key = f"virtual-gpu/{self._generation}/{socket.gethostname()}/{index}"
        owner = int(self._store.compare_set(key, "", str(self._rank)))
        if owner != self._rank:
            raise dist.DistBackendError(
                "NCCL error: ncclInvalidUsage. Duplicate GPU detected : "
                f"rank {owner} and rank {self._rank} both on CUDA device {index}"
            )
        self._claimed.add(device)


class _Groups:
    def __init__(self) -> None:
        self.by_name: dict[str, _NcclGroup] = {}
        self.generation = 0  # torchrun's store outlives `destroy_process_group`.

    def get(self, group: Any) -> _NcclGroup | None:
        return self.by_name.get(getattr(group or dist.group.WORLD, "group_name", ""))


_groups = _Groups()


def install() -> None:
    if not dist.is_available():
        return
    c10d = dist.distributed_c10d
    wrappers: dict[str, Function] = {
        "init_process_group": _init_process_group,
        "new_group": _new_group,
        "get_backend": _get_backend,
        "barrier": _barrier,
    }
    for name, wrapper in wrappers.items():
        wrap(c10d, name, wrapper)
        setattr(dist, name, getattr(c10d, name))
    replace(dist, is_nccl_available=returning(True))
    chooser = (
        "_get_object_coll_device" if hasattr(c10d, "_get_object_coll_device") else "_get_pg_default_device"
    )
    wrap(c10d, chooser, _device_for_objects)


def _init_process_group(create: Function, *args: Any, **kwargs: Any) -> None:
    backend = _create_over_gloo(create, args, kwargs, _NCCL_AND_GLOO)[1]
    _groups.by_name.clear()
    _groups.generation += 1
    _register(dist.group.WORLD, backend)


def _new_group(create: Function, *args: Any, **kwargs: Any) -> Any:
    group, backend = _create_over_gloo(create, args, kwargs, dist.get_backend())
    _register(group, backend)
    return group


def _create_over_gloo(create: Function, args: Any, kwargs: Any, default_backend: str) -> tuple[Any, str]:
    arguments = inspect.signature(create).bind(*args, **kwargs).arguments
    backend = (arguments.get("backend") or default_backend).lower()
    if "nccl" in backend:
        arguments["backend"] = "gloo"
        arguments.pop("pg_options", None)
    arguments.pop("device_id", None)
    return create(**arguments), backend


def _register(group: Any, backend: str) -> None:
    if "nccl" in backend and isinstance(group, dist.ProcessGroup):
        _groups.by_name[group.group_name] = _NcclGroup(group, backend, _groups.generation)


def _get_backend(get_backend: Function, group: Any = None) -> Any:
    real = get_backend(group)
    nccl = _groups.get(group)
    return real if nccl is None else nccl.backend


def _device_for_objects(choose: Function, group: Any = None) -> Any:
    real = choose(group)
    nccl = _groups.get(group)
    return real if nccl is None or nccl.accepts_cpu else type(real)("cuda")


def _barrier(barrier: Function, group: Any = None, async_op: bool = False, *args: Any, **kwargs: Any) -> Any:
    """Runs the barrier on the CPU. torch's own would pass gloo a CUDA device."""
    group = group or dist.distributed_c10d._get_default_group()
    if not isinstance(group, dist.ProcessGroup):
        return barrier(group)
    options = dist.distributed_c10d.BarrierOptions()
    options.device = driver.TORCH_DEVICES[CPU]
    if kwargs.get("timeout") is not None:
        options.timeout = kwargs["timeout"]
    with torch._C._DisableTorchDispatch():
        work = group.barrier(opts=options)
    if async_op:
        return work
    work.wait()
    return None


def run_collective(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    names = [argument.name for argument in operator._schema.arguments]
    nccl = _groups.get(dist.ProcessGroup.unbox(args[names.index("process_group")]))
    if nccl is not None:
        _check_nccl_devices(nccl, operator, tensors_in(args))
        if operator._schema.name in _NCCL_IGNORES_SHAPES:
            args = [arg.view(-1) if isinstance(arg, torch.Tensor) else arg for arg in args]
    # gloo's threads keep a copy of the mode stack, and would need the GIL to free it, even during exit.
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        return operator(*args, **kwargs)
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def _check_nccl_devices(nccl: _NcclGroup, operator: Any, tensors: Sequence[torch.Tensor]) -> None:
    used = {read_tag(tensor) for tensor in tensors} - {UNDECIDED}
    if torch._C._current_graph_task_id() != -1:
        used.discard(CPU)  # During backward, DDP reduces its own CPU map of the parameters in use.
    if CPU in used and not nccl.accepts_cpu:
        raise RuntimeError("No backend type associated with device type cpu")
    if len(used) > 1:
        raise driver.mismatch(min(used), max(used), operator)
    for device in used - {CPU}:
        nccl.claim(device)

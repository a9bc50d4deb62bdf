"""torch's replicate and parallel_apply, with one replica on each rank."""

from __future__ import annotations

import io
import pickle
import weakref
from typing import Any, Sequence

import torch
from torch import nn

from .calls import _Call, _is_cache, _sample
from .chunks import _broadcast, _Gather, _leaves, _map, _Scatter
from .exchange import _stop
from .job import _Job, is_distributed, rank, world_size
from .optimizers import _reduced
from .summing import _Entrance, _Replicate
from .wrapper import _can_split

# For each model, the positions of the parameters and the inputs that its forward() writes to.
_written: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()


class _Packer(pickle.Pickler):
    """Takes any picklable value apart into its tensors and a skeleton."""

    def __init__(self, value: Any) -> None:
        super().__init__(file := io.BytesIO())
        self.tensors: list[torch.Tensor] = []
        self.dump(value)
        self.clear_memo()
        self.skeleton = file.getvalue()

    def persistent_id(self, item: Any) -> int | None:
        if not isinstance(item, torch.Tensor):
            return -1 if _is_cache(item) else None
        self.tensors.append(item)
        return len(self.tensors) - 1


class _Unpacker(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self.tensors = tensors

    def persistent_load(self, index: int) -> Any:
        return self.tensors[index] if index >= 0 else ...


class _ReplicaCall(_Call):
    in_backward = False
    module: Any

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        tracked = [t for t in (*self.parameters, *module.buffers()) if t.requires_grad]
        tracked = tracked if torch.is_grad_enabled() else []
        outputs: Any = _Replicate.apply(self, *tracked) if tracked else [None]
        *copies, self.last = outputs
        # `.data =` on an alias is lost, as under DataParallel.
        own = {id(p): p.detach() for p in self.parameters if rank() != 0 or torch.is_grad_enabled()}
        own.update(zip(map(id, tracked), copies))
        self.original, layers = module, {id(m): m._replicate_for_data_parallel() for m in module.modules()}
        for layer, twin in zip(module.modules(), layers.values()):
            vars(twin)["_former_parameters"] = weights = {}
            for name, child in layer._modules.items():
                twin._modules[name] = layers.get(id(child))
            vars(twin).pop("_compiled_call_impl", None)  # what torch.compile made is bound to the original
            if "_orig_mod" in twin._modules:
                vars(twin)["forward"] = twin._modules["_orig_mod"]
            for name, parameter in layer._parameters.items():
                twin._parameters[name] = weights[name] = own.get(id(parameter), parameter)
            for name, buffer in layer._buffers.items():
                twin._buffers[name] = own.get(id(buffer), buffer)
        self.module = layers[id(module)]

    def own_input(self, *chunks: Any) -> Any:
        chunk = chunks[rank() if rank() < self.count else 0]
        if not torch.is_tensor(chunk := chunk.rows if hasattr(type(chunk), "is_shard") else chunk):
            return chunk
        if not chunk.requires_grad:
            return chunk.to(_Job.device, copy=chunk.is_cuda and rank() != 0)
        sizes = [*(it.numel() for it in chunks), *[0] * (world_size() - self.count)]
        own = _Scatter.apply(torch.cat([it.to(_Job.device).reshape(-1) for it in chunks]), sizes, self)
        return own.view(chunk.shape) if rank() < self.count else chunk.detach().to(_Job.device) + own.sum()

    def marks(self, tensors: list[Any]) -> list[Any]:
        """These change with the tensors. A write through `.data` shows only in values, which are slow."""
        return [
            torch.is_tensor(t)
            and (t.is_inference() or t._version, t.data_ptr(), self.is_checked and repr(_sample([t])))
            for t in tensors
        ]

    def apply(self, chunks: list[Any]) -> list[Any]:
        self.count, columns = len(chunks), list(zip(*map(_leaves, chunks)))
        first = [column[0] if torch.is_tensor(column[0]) else None for column in columns]
        self.inputs = [it for it in first if torch.is_tensor(it)]
        remaining = iter(columns)
        if any(len(_leaves(chunk)) != len(first) for chunk in chunks):  # a scatter of the script's own
            args, kwargs = _map(lambda it: self.own_input(*[it] * self.count), chunks[rank() % self.count])
        else:
            args, kwargs = _map(lambda _: self.own_input(*next(remaining)), chunks[0])
        watched = [t if getattr(t, "layout", 0) == torch.strided else None for t in self.parameters + first]
        before = self.marks(watched)

        def describe() -> Any:
            written = {k for k, mark in enumerate(self.marks(watched)) if mark != before[k]}
            return packed.skeleton, [(tuple(t.shape), t.requires_grad) for t in packed.tensors], written

        args, self.layers = args if isinstance(args, (list, tuple)) else (args,), list(self.module.modules())
        with self.running(describe):
            packed = _Packer(self.module(*args, **kwargs))
        skeletons, layouts, written = zip(*self.descriptions)
        self.keep_first_writes(watched, written)
        if self.is_checked and torch.is_grad_enabled():
            self.check_for_leaks(packed.tensors, [self.last, *_leaves((args, kwargs))])
        self.anchor = None if self.last is None else _Entrance.apply(self, self.last)
        if len(set(map(len, layouts))) > 1:
            raise TypeError("The chunks' outputs cannot be joined: they hold different numbers of tensors.")
        parts = [self.parts_of(tensor, column) for tensor, column in zip(packed.tensors, zip(*layouts))]
        return [_Unpacker(it, [part[k] for part in parts]).load() for k, it in enumerate(skeletons)]

    def check_for_leaks(self, outputs: list[torch.Tensor], entrances: list[Any]) -> None:
        """A trained tensor that is not the replica's own would get the gradient of one chunk alone."""
        seen = {getattr(it, "grad_fn", None) for it in entrances if torch.is_tensor(it)} | {None}
        pending: list[Any] = [tensor.grad_fn for tensor in outputs]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += (child for child, _ in node.next_functions)
                if id(getattr(node, "variable", None)) in _reduced:
                    _stop("forward() trains a tensor that it finds in a list or a closure. Register it.")

    def keep_first_writes(self, watched: list[Any], written: Sequence[set[int]]) -> None:
        known = _written.setdefault(self.original, set())
        known.update(*written)
        for k in known if rank() != 0 and torch.is_grad_enabled() else ():
            if k < len(self.parameters):  # backward needs the values that this rank wrote
                watched[k].data = watched[k].data.clone()
        for tensor in (t for k, t in enumerate(watched) if k in known and t is not None):
            _broadcast([tensor])

    def parts_of(self, mine: torch.Tensor, column: Any) -> list[torch.Tensor]:
        shapes, tracked = zip(*column)
        sizes = [*(torch.Size(shape).numel() for shape in shapes), *[0] * (world_size() - self.count)]
        own = mine.to(_Job.device).reshape(-1)[: sizes[rank()]]
        whole = _Gather.apply(own, sizes, self, self.anchor if any(tracked) else None)
        return [part.view(shape) for part, shape in zip(whole.split(sizes), shapes)]


def replicate(network: Any, devices: Sequence[Any], detach: bool = False) -> Any:
    """torch.nn.parallel.replicate. Under torchrun each entry stands for this rank's one replica."""
    if not is_distributed():
        return nn.parallel.replicate(network, devices, detach)
    if not _can_split():
        return [network] * len(devices)
    with torch.set_grad_enabled(torch.is_grad_enabled() and not detach):
        call = _ReplicaCall(network)
    replica, call.module = call.module, weakref.proxy(call.module)
    vars(replica)["_call"] = call
    return [replica] * len(devices)


def parallel_apply(modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> Any:
    """torch.nn.parallel.parallel_apply, for what `replicate` returned."""
    if not is_distributed():
        return nn.parallel.parallel_apply(modules, inputs, kwargs_tup, devices)
    kwargs_tup = kwargs_tup or [{}] * len(modules)
    if not _can_split():
        return nn.parallel.parallel_apply(modules, inputs, kwargs_tup, [_Job.device] * len(modules))
    if len(modules) > world_size() or any(other is not modules[0] for other in modules):
        _stop(f"the script asks for {len(modules)} replicas of a model, and has {world_size()} ranks.")
    return vars(modules[0])["_call"].apply(list(zip(inputs, kwargs_tup)))

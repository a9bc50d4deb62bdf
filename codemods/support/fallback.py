"""The wrapper for programs that DistributedDataParallel cannot serve."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import nn

from .calls import _to_split
from .chunks import _leaves, _map
from .job import is_distributed
from .rebinding import _Rebinding  # noqa: F401  # `load` takes the wrapper that is defined last
from .replication import parallel_apply, replicate
from .wrapper import _can_split, _Wrapper


def _concatenate(outputs: Sequence[Any], dim: int) -> Any:
    def join(*parts: Any) -> Any:
        if not (torch.is_tensor(parts[0]) or parts[0] in (None, (), [], {}, ...)):
            raise TypeError(f"A model that returns a {type(parts[0]).__name__} cannot be split.")
        return torch.cat(list(map(torch.atleast_1d, parts)), dim) if torch.is_tensor(parts[0]) else parts[0]

    columns = iter(zip(*map(_leaves, outputs)))
    return _map(lambda _: join(*next(columns)), outputs[0])


class DataParallel(_Wrapper):
    """nn.DataParallel, step by step, with one replica on each rank. Without torchrun it is nn.DataParallel.

    It sums the gradients inside the graph and not during the backward pass, so autograd.grad, hooks and
    subclasses work as before.
    """

    def __init__(self, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        if not is_distributed():
            nn.DataParallel.__init__(self, module, device_ids, output_device, dim)
            return
        super().__init__(module, dim)
        if len(device_ids or ()) == 1:
            self.cuda()  # as nn.DataParallel does for a single device
        if hasattr(device_ids, "is_one_gpu"):
            self._use_ranks(1)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not is_distributed():
            return super().forward(*inputs, **kwargs)
        if len(self.device_ids) == 1 or not _can_split():
            chunks, options = self.scatter(inputs, kwargs, self.device_ids[:1])
            return self._on_whole_batch(chunks[0], options[0])()
        chunks, options = self.scatter(inputs, kwargs, self.device_ids)
        replicas = self.replicate(self.module, self.device_ids[: len(chunks)])
        return self.gather(self.parallel_apply(replicas, chunks, options), self.output_device)

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        if not is_distributed():
            return super().scatter(inputs, kwargs, device_ids)

        def chunks_of(it: Any) -> Any:
            if torch.is_tensor(it):
                return it.chunk(len(device_ids), self.dim)
            return [it] * (sum(map(bool, it.sizes)) if hasattr(type(it), "is_shard") else len(device_ids))

        whole = inputs, kwargs or {}
        if len(device_ids) > 1 and type(self).scatter is DataParallel.scatter:
            _to_split(whole)
        device_ids = device_ids if any(whole) else device_ids[:1]
        rows = map(iter, zip(*map(chunks_of, _leaves(whole))))
        return tuple(zip(*(_map(lambda _, row=row: next(row), whole) for row in rows)))  # type: ignore[misc]

    def replicate(self, module: Any, device_ids: Any) -> Any:
        return replicate(module, device_ids, not torch.is_grad_enabled())

    def parallel_apply(self, replicas: Any, inputs: Any, kwargs: Any) -> Any:
        return parallel_apply(replicas, inputs, kwargs, self.device_ids[: len(replicas)])

    def gather(self, outputs: Any, output_device: Any) -> Any:
        return _concatenate(outputs, self.dim) if is_distributed() else super().gather(outputs, output_device)

    def _takes_shards(self) -> bool:
        steps = type(self).forward, self.scatter, self.parallel_apply
        return all(it.__module__ == __name__ for it in steps) and self.dim == 0 and len(self.device_ids) > 1

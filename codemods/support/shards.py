"""The sharded training step: DistributedDataParallel on this rank's slice of each batch."""

from __future__ import annotations

import copy
import math
import numbers
from typing import Any, Callable, Iterator, MutableMapping

import torch
import torch.distributed as dist

from .chunks import _map_tensors, _Packer, _tensors_in, _Unpacker
from .gradients import _Function
from .inputs import _scattered
from .job import _in_lockstep, rank, world_size
from .losses import _part_of_loss
from .meeting import _meet, _stop
from .replication import _models, _replica_of, _run_own_chunk
from .slices import _can_slice, _chunk_sizes, _is_fit, _slices_of
from .transfers import _group_for, _meet_and_gather
from .wrapper import DataParallel, _real_wrapper


class Shards:
    """Iterates over this rank's slice of each of a loader's batches, and trains `model` on it.

    In the loop the batch and the model's outputs hold only this rank's samples. Pass them to `run` and
    `loss`, and read them through `whole` or `sized`. Without torchrun, and wherever a loader or a batch
    cannot be sliced, the batches are whole and these methods change nothing.
    """

    def __init__(self, loader: Any, model: Any) -> None:
        self._loader, self._model = loader, model
        self._step: _Step | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._step = None
        if world_size() == 1 or not (_in_lockstep() and _is_plain(self._model) and _can_slice(self._loader)):
            yield from self._loader
            return
        for batch, indices in _slices_of(self._loader):
            step = _Step(indices, batch)
            self._step = step if _is_fit(step.sizes) else None
            yield batch if self._step else step.whole(batch)

    def run(self, model: Any, /, *inputs: Any, **kwargs: Any) -> Any:
        """`model(...)` for this rank's samples."""
        if self._step is None:
            return model(*inputs, **kwargs)
        own = self._step.sizes[rank()]
        if not _is_plain(model) or any(t.shape[:1] != (own,) for t in _tensors_in((inputs, kwargs))):
            _stop(
                "Shards.run() takes a wrapped model, and tensors with one row for each sample of the loop's "
                "batch. Use the exact strategy if the loop folds crops or frames into the batch."
            )
        step, twin = self._step, copy.copy(model)  # so that it is still called as a module
        vars(twin)["forward"] = lambda *args, **options: step.forward(model.module, (args, options))
        return twin(*inputs, **kwargs)

    def loss(self, criterion: Any, output: Any, target: Any, /, **options: Any) -> Any:
        """The whole batch's `criterion(output, target)`, in value and in gradient."""
        if self._step and (part := _part_of_loss(criterion, output, target, options)):
            return self._step.combine(*part)
        return criterion(self.whole(output), self.whole(target), **options)

    def whole(self, value: Any) -> Any:
        """Part of the batch or of the outputs, with the samples of all ranks."""
        return self._step.whole(value) if self._step else value

    def sized(self, value: Any) -> Any:
        """Like `whole` for a part of the batch, where only its shape is read. Nothing is sent."""
        if self._step is None or not (torch.is_tensor(value) and value.dim()):
            return self.whole(value)
        rows = len(value) * sum(self._step.sizes) // self._step.sizes[rank()]
        return value.new_empty(()).expand(rows, *value.shape[1:])


def _is_plain(model: Any) -> bool:
    """Whether a wrapper cuts and joins batches as DataParallel does."""
    methods = "forward", "scatter", "replicate", "parallel_apply", "gather"
    wrapper = _real_wrapper(model)
    return (
        isinstance(wrapper, DataParallel)
        and all(getattr(type(wrapper), name) is getattr(DataParallel, name) for name in methods)
        and not (wrapper.dim or wrapper._on_one_gpu or model._forward_hooks or model._forward_pre_hooks)
        and vars(wrapper).keys().isdisjoint(methods)
    )


class _Step:
    """One batch that is shared out between the ranks."""

    def __init__(self, indices: list[Any], batch: Any) -> None:
        self.texts = _fields_of_strings(batch)
        self.sizes = _chunk_sizes(len(indices))
        self.first_indices = [index for index in indices[:8] if isinstance(index, (numbers.Integral, str))]
        self.gathered: dict[int, tuple[Any, Any]] = {}
        self.call: Any = None

    def forward(self, module: Any, chunk: Any) -> Any:
        replica = _replica_of(module)
        self.call, device = vars(replica)["_ddp_origin"][1], _models[module].device
        chunk = _map_tensors(
            lambda tensor: _scattered(tensor, device), self._with_whole_lists(chunk) if self.texts else chunk
        )
        batch = f"of {sum(self.sizes)} samples from {self.first_indices}"
        packed, _, _ = _run_own_chunk(replica, chunk, batch, idle=False, gather=False)
        return _Unpacker(packed.skeleton, list(map(torch.atleast_1d, packed.tensors))).load()

    def _with_whole_lists(self, value: Any) -> Any:
        """DataParallel splits tensors alone, so each replica got all of a batch's strings."""
        if any(value is field for field in self.texts):
            return self.whole(value)
        if isinstance(value, dict) and value:
            return type(value)([(key, self._with_whole_lists(item)) for key, item in value.items()])
        if isinstance(value, (list, tuple)) and value:
            return getattr(value, "_make", type(value))(map(self._with_whole_lists, value))
        return value

    def combine(self, part: torch.Tensor, factor: Any, weight: Any) -> Any:
        """A slice whose labels are all ignored has a mean of 0 / 0, and a factor of 0."""
        if part.is_cuda:  # reading a number would stall the GPU
            one = part.new_ones((), dtype=torch.float64)
            factor = one * factor
            sums = torch.stack([(part.detach() * factor).where(factor != 0, 0), one * weight])
            _meet("a loss")
            dist.all_reduce(sums, group=_group_for(sums.device))
            loss, share = (sums[0] / sums[1]).to(part.dtype), factor / sums[1]
        else:
            factor = float(factor)
            total, weights = map(sum, zip(*_meet("a loss", (factor and factor * part.item(), float(weight)))))
            scale = 1 / weights if weights else math.inf
            loss, share = part.new_tensor(total * scale), factor * scale
        return self._link(loss, part, lambda grad: grad * share) if part.requires_grad else loss

    def whole(self, value: Any) -> Any:
        if id(value) not in self.gathered:
            packed = _Packer(value)
            mine = packed.tensors
            outline = packed.skeleton, [t.requires_grad for t in mine]
            device = next((t.device for t in mine if t.is_cuda), torch.device("cpu"))
            outlines, rows = _meet_and_gather("gathering a batch", outline, mine, device)
            (skeletons, tracked), rows = zip(*outlines), rows[: len(self.sizes)]
            joined = list(map(self._join, mine, zip(*rows), map(any, zip(*tracked))))
            parts = [_Unpacker(skeleton, joined).load() for skeleton in skeletons[: len(self.sizes)]]
            self.gathered[id(value)] = value, _with_all_strings(parts)
        return self.gathered[id(value)][1]

    def _join(self, mine: torch.Tensor, parts: Any, tracked: bool) -> Any:
        parts = list(map(torch.atleast_1d, parts))
        joined, start = torch.cat(parts).to(mine.device), sum(map(len, parts[: rank()]))
        if not tracked:
            return joined
        rows = slice(start, start + len(parts[rank()]))
        return self._link(joined, mine, lambda grad: grad[rows].reshape(mine.shape))

    def _link(self, shared: torch.Tensor, mine: torch.Tensor, own_part: Callable[[Any], Any]) -> Any:
        with torch.enable_grad():  # what is gathered for a metric may later serve a loss
            return _Shared.apply(self.call, [shared], own_part, mine, *getattr(self.call, "anchors", ()))


def _fields_of_strings(batch: Any) -> list[Any]:
    items = list(
        batch.values()
        if isinstance(batch, MutableMapping)
        else batch
        if isinstance(batch, (list, tuple))
        else ()
    )
    if items and isinstance(items[0], (str, bytes)):
        return [batch]
    return [field for item in items for field in _fields_of_strings(item)]


def _with_all_strings(parts: list[Any]) -> Any:
    """A collated batch holds a field of strings as a sequence, of which each rank has a part."""
    first = parts[0]
    if isinstance(first, MutableMapping):
        for key in list(first):
            first[key] = _with_all_strings([part[key] for part in parts])
    if not isinstance(first, (list, tuple)):
        return first
    if first and isinstance(first[0], (str, bytes)):
        return type(first)(text for part in parts for text in part)
    return getattr(first, "_make", type(first))(map(_with_all_strings, map(list, zip(*parts))))


class _Shared(_Function):
    """From this rank's part to a value that all ranks hold."""

    @staticmethod
    def forward(ctx: Any, call: Any, shared: list[torch.Tensor], own_part: Any, *tensors: Any) -> Any:
        ctx.call, ctx.own_part, ctx.anchors = call, own_part, len(tensors) - 1
        return shared[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if torch.is_grad_enabled() or ctx.call is None:
            _stop("a sharded loop allows no second derivatives. Use the exact strategy for this one.")
        ctx.call.backward.begin()
        return (None, None, None, ctx.own_part(grad), *[None] * ctx.anchors)

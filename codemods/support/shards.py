"""The sharded training step: DistributedDataParallel on this rank's slice of each batch."""

from __future__ import annotations

import copy
import zlib
from typing import Any, Callable, Iterator, MutableMapping

import torch
import torch.distributed as dist

from .chunks import _map_tensors, _Packer, _Pick, _refill, _tensors_in, _Unpacker
from .gradients import _fills_grads, _Function
from .job import _in_lockstep, rank, world_size
from .losses import _part_of_loss
from .meeting import _meet, _stop
from .members import _Members
from .randomness import _follow_rank_zero, _own_randomness, _random_news
from .replication import _is_audited, _Model, _models, _reducer_key
from .slices import _can_slice, _chunk_sizes, _slices_of
from .transfers import _copy_from_rank_zero, _gather_all, _group_for, _layout_of
from .wrapper import DataParallel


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
        if world_size() == 1 or not (_in_lockstep() and _can_slice(self._loader) and _is_plain(self._model)):
            yield from self._loader
            return
        for batch, indices in _slices_of(self._loader):
            step = _Step(indices)
            self._step = step if len(step.sizes) == world_size() else None
            yield batch if self._step else step.whole(batch)

    def run(self, model: Any, /, *inputs: Any, **kwargs: Any) -> Any:
        """`model(...)` for this rank's samples."""
        if self._step is None:
            return model(*inputs, **kwargs)
        own = self._step.sizes[rank()]
        if not _is_plain(model) or any(t.shape[:1] != (own,) for t in _tensors_in((inputs, kwargs))):
            _stop("Shards.run() takes a wrapped model, and only tensors that come from the loop's batch.")
        step, twin = self._step, copy.copy(model)
        vars(twin)["forward"] = lambda *args, **options: step.forward(model, (args, options))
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
        if self._step is None or not torch.is_tensor(value):
            return self.whole(value)
        rows = len(value) * sum(self._step.sizes) // self._step.sizes[rank()]
        return value.new_empty(()).expand(rows, *value.shape[1:])


def _is_plain(model: Any) -> bool:
    """Whether a wrapper cuts and joins batches as DataParallel does."""
    methods = "forward", "scatter", "parallel_apply", "gather"
    return (
        isinstance(model, DataParallel)
        and all(getattr(type(model), name) is getattr(DataParallel, name) for name in methods)
        and type(model).replicate is DataParallel.replicate
        and not (model.dim or model._forward_hooks or model._forward_pre_hooks)
        and vars(model).keys().isdisjoint((*methods, "replicate"))
    )


class _Step:
    """One batch that is shared out between the ranks."""

    def __init__(self, indices: list[Any]) -> None:
        self.sizes = _chunk_sizes(len(indices))
        self.digest = zlib.crc32(repr([i for i in indices if isinstance(i, (int, str))]).encode())
        self.gathered: dict[int, tuple[Any, Any]] = {}
        self.reducer: Any = None  # set if the model ran straight on its own parameters
        self.due: tuple[bool, list[torch.Tensor]] | None = None  # what rank 0 has yet to pass on

    def forward(self, wrapper: Any, chunk: Any) -> Any:
        model, members = _models.get(wrapper.module), _Members(wrapper.module)
        self.reducer = model and _ready_reducer(model, members.trainable())
        if model is None or self.reducer is None:
            return self._forward_gathered(wrapper, chunk)
        model.calls += 1
        self.due = model.device.type == "cuda", members.buffers
        args, kwargs = _map_tensors(lambda tensor: tensor.to(model.device, copy=True), chunk)
        marks = [(p._version, p.data_ptr()) for p in members.parameters]
        _Model.running = True
        try:
            with _own_randomness(self.due[0], idle=False):
                outputs = members.copy({})(*args, **kwargs)
        finally:
            _Model.running = False
        if marks != [(p._version, p.data_ptr()) for p in members.parameters]:
            _stop("forward() has begun to write to a parameter. Use the exact strategy for this loop.")
        return _map_tensors(lambda tensor: tensor if tensor.dim() else tensor[None], outputs)

    def _forward_gathered(self, wrapper: Any, chunk: Any) -> Any:
        """As in the exact strategy, which checks the model and serves all that DDP cannot."""
        args, kwargs = _refill(chunk, self.whole(_tensors_in(chunk)))
        chunks, options = wrapper.scatter(args, kwargs, wrapper.device_ids)
        replicas = wrapper.replicate(wrapper.module, wrapper.device_ids)
        outputs = wrapper.parallel_apply(replicas, chunks, options)
        call = vars(replicas[0])["_ddp_origin"][1]
        own = (_Pick.apply(call, *column) for column in zip(*map(_tensors_in, outputs)))
        return _refill(outputs[rank()], [tensor if tensor.dim() else tensor[None] for tensor in own])

    def _meet(self, purpose: str, message: Any) -> list[Any]:
        """Also does what the exact strategy does right after a forward pass, which saves a meeting."""
        due, self.due = self.due, None
        news = _random_news(due[0]) if due else None
        digests, all_news, messages = zip(*_meet(purpose, (self.digest, news, message)))
        if len(set(digests)) > 1:
            _stop("the ranks held different batches. Look for a sampler with a random generator of its own.")
        if due:
            _follow_rank_zero(all_news[0], due[0])
            _copy_from_rank_zero(due[1])
        return list(messages)

    def combine(self, part: torch.Tensor, factor: Any, weight: Any) -> Any:
        """A slice whose labels are all ignored has a mean of 0 / 0, and a factor of 0."""
        if part.is_cuda:  # reading a number would stall the GPU
            one = part.new_ones((), dtype=torch.float64)
            factor = one * factor
            sums = torch.stack([(part.detach() * factor).where(factor != 0, 0), one * weight])
            self._meet("a loss", None)
            dist.all_reduce(sums, group=_group_for(sums.device))
        else:
            factor = float(factor)
            replies = self._meet("a loss", (factor and factor * part.item(), float(weight)))
            sums = part.new_tensor([*map(sum, zip(*replies))], dtype=torch.float64)
        total, weights = sums
        return self._link((total / weights).to(part.dtype), part, lambda grad: grad * (factor / weights))

    def whole(self, value: Any) -> Any:
        if id(value) not in self.gathered:
            packed = _Packer(value)
            mine = packed.tensors
            outline = packed.skeleton, [_layout_of(t) for t in mine], [t.requires_grad for t in mine]
            skeletons, layouts, tracked = zip(*self._meet("gathering a batch", outline))
            device = next((t.device for t in mine if t.is_cuda), torch.device("cpu"))
            rows = _gather_all(mine, layouts, device)[: len(self.sizes)]
            joined = list(map(self._join, mine, zip(*rows), map(any, zip(*tracked))))
            parts = [_Unpacker(skeleton, joined).load() for skeleton in skeletons[: len(self.sizes)]]
            self.gathered[id(value)] = value, _with_all_strings(parts)
        return self.gathered[id(value)][1]

    def _join(self, mine: torch.Tensor, parts: Any, tracked: bool) -> Any:
        joined, start = torch.cat(parts).to(mine.device), sum(map(len, parts[: rank()]))
        return self._link(joined, mine, lambda grad: grad[start : start + len(mine)]) if tracked else joined

    def _link(self, shared: torch.Tensor, mine: torch.Tensor, own_part: Callable[[Any], Any]) -> Any:
        parameters = self.reducer.parameters if self.reducer else ()
        return _Shared.apply(self.reducer, [shared], own_part, mine, *parameters)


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


def _ready_reducer(model: _Model, trainable: list[torch.Tensor]) -> Any:
    """The DistributedDataParallel that gathered steps have started, unless one more of those is due."""
    if not trainable or _is_audited(model.calls + 1) or model.written.known:
        return None
    if any(parameter._backward_hooks for parameter in trainable):
        return None
    probe = _Shared.apply(None, [trainable[0].new_empty(())], None, *trainable)
    key = _reducer_key([node for node, _ in probe.grad_fn.next_functions], trainable)
    reducer = model.reducers.get(key, (None,))[0]
    return reducer if reducer and reducer.ddp is not None else None


class _Shared(_Function):
    """From this rank's part to a value that all ranks hold. Unused parameters get zeros through it."""

    @staticmethod
    def forward(ctx: Any, reducer: Any, shared: list[torch.Tensor], own_part: Any, *tensors: Any) -> Any:
        ctx.reducer, ctx.own_part, ctx.count = reducer, own_part, len(tensors)
        return shared[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        own = ctx.own_part(grad)
        if ctx.reducer is not None:
            if not _fills_grads([node for node, _ in ctx.next_functions[1:]]):
                _stop("a sharded loop allows only a plain backward(). Use the exact strategy for this one.")
            ctx.reducer.prepare(torch._C._current_graph_task_id())
            own = own * world_size()  # DDP takes the mean of the ranks' gradients, and the sum is due
        return (None, None, None, own, *[None] * (ctx.count - 1))

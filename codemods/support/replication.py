"""Running one replica of a model on each rank."""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from itertools import chain
from typing import Any, Sequence

import torch
from torch import nn

from .chunks import _Join, _Packer, _Pick, _refill, _tensors_in, _Unpacker
from .drift import _compare_sums, _sums_of, _Watch
from .gradients import _any_hooked, _Call, _Reducer
from .inputs import _input_marks, _scattered, _share_edits
from .job import _can_communicate, rank, world_size
from .meeting import _expect_same, _meet, _portable, _stop
from .members import _Members
from .optimizers import _mark_as_wrapped
from .randomness import _follow_rank_zero, _own_randomness, _random_news
from .transfers import _copy_from_rank_zero, _layout_of, _meet_and_gather, _sent_along, _take_over
from .weights import _WrittenWeights

# Kept beside the models rather than on them, so that copies and pickles carry none of it.
_models: weakref.WeakKeyDictionary[nn.Module, _Model] = weakref.WeakKeyDictionary()
_compiled: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()  # what calls its replicas


class _Model:
    """What is remembered about a model from one call to the next."""

    running = False  # whether a replica of any model is in its forward

    def __init__(self, module: nn.Module) -> None:
        self.device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        self.calls, self.watch = 0, _Watch(module)
        self.reducers: dict[Any, tuple[_Reducer, Any]] = {}
        self.written = _WrittenWeights()
        self.edited: set[int] = set()  # the positions of the inputs that forward() changes in place
        self.loose_leaves: list[weakref.ref[torch.Tensor]] = []
        state = list(chain(module.to(self.device).parameters(), module.buffers()))
        reports = _meet("the first use of a model", (self.device, [_layout_of(t) for t in state]))
        if len({device for device, _ in reports}) > 1:
            _stop("some ranks have no GPU. Start no more ranks on a node than it has GPUs.")
        if any(report != reports[0] for report in reports):
            _stop("the ranks built different models.")
        _copy_from_rank_zero(state)

    def start_call(self, trainable: list[torch.Tensor], can_reduce: bool) -> _Call:
        if any(reducer.is_outgrown() for reducer, _ in self.reducers.values()):
            self.reducers.clear()  # or the nodes that they keep alive would expect the old shapes
            gc.collect()
        call = _Call(trainable)
        if trainable and can_reduce:
            # Freezing, replacing or moving a parameter changes these nodes, on which a reducer is hooked.
            key = tuple(map(id, call.accumulators))
            if key not in self.reducers:
                self.calls, self.reducers[key] = 0, (_Reducer(trainable), call.accumulators)
            self.reducers[key] = self.reducers.pop(key)  # the most recently used comes last
            call.backward.reducer = reducer = self.reducers[key][0]
            reducer.build_if_useful()
            if len(self.reducers) > 3:
                del self.reducers[next(iter(self.reducers))]
        self.calls += 1
        return call

    def check_for_leaks(self, outputs: list[torch.Tensor], entrances: list[torch.Tensor]) -> None:
        """Stops if the replica trains a tensor that passed no gate, since its gradient would stay local."""
        seen = {tensor.grad_fn for tensor in entrances} | {None}
        pending: list[Any] = [tensor.grad_fn for tensor in outputs]
        leaves = []
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                pending.extend(child for child, _ in node.next_functions)
                if type(node).__name__ == "AccumulateGrad":
                    leaves.append(node.variable)
        earlier = {id(leaf()) for leaf in self.loose_leaves}  # one that forward() makes is new every time
        self.loose_leaves = [weakref.ref(leaf) for leaf in leaves]
        for leaf in leaves:
            if id(leaf) in earlier:
                _stop(
                    f"the model cannot be split: forward() trains a tensor of shape {tuple(leaf.shape)} that "
                    "it reaches through a plain list, a dict, a closure or an unsplit argument. Register it "
                    "on the model, and use it through `self`."
                )


def _can_split() -> bool:
    # A thread of the program's own keeps no order with the other ranks. Autograd's threads do.
    if threading.current_thread() is not threading.main_thread() and torch._C._current_graph_task_id() == -1:
        return False
    return _can_communicate() and world_size() > 1 and not _Model.running and not torch._C._is_tracing()


def replica_index(gpu: Any) -> Any:
    """The number of a replica's GPU, where forward() takes it for the replica's place in the batch."""
    return rank() if _Model.running else gpu


def _replica_of(module: nn.Module) -> nn.Module:
    """A shallow copy, as DataParallel made, whose trainable tensors come through the gates."""
    if module not in _models:
        _models[module] = _Model(module)
    model, members = _models[module], _Members(module)
    trainable = members.trainable()
    sparse = any(vars(layer).get("sparse") is True for layer in members.layers)
    call = model.start_call(trainable, not sparse and all(type(t) is nn.Parameter for t in trainable))
    _mark_as_wrapped(members.parameters)
    replica = members.copy(model.written.stand_ins(members.parameters, call.gated))
    vars(replica)["_ddp_origin"] = module, call, members
    return replica


def _run_replica(replica: nn.Module, chunk: Any, gpu: bool, idle: bool) -> _Packer:
    args, kwargs = chunk
    compiled = _compiled.get(vars(replica)["_ddp_origin"][0])
    run = functools.partial(compiled, replica) if compiled else replica
    _Model.running = True
    try:
        with _own_randomness(gpu, idle):
            return _Packer(run(*(args if isinstance(args, (list, tuple)) else (args,)), **kwargs))
    finally:
        _Model.running = False


def _own_inputs(call: _Call, chunks: list[Any], device: torch.device) -> list[torch.Tensor]:
    rows = [_tensors_in(chunk) for chunk in chunks]
    tracked = zip(*([tensor for tensor in row if tensor.requires_grad] for row in rows))
    return [
        _Pick.apply(call, *next(tracked)).to(device, copy=True)
        if tensor.requires_grad
        else _scattered(tensor, device)
        for tensor in rows[rank() if rank() < len(rows) else 0]
    ]


def _run_own_chunk(
    replica: Any, chunk: Any, batch: Any, idle: bool, gather: bool
) -> tuple[_Packer, Any, Any]:
    """Runs this rank's replica, and meets the others, who must describe the same `batch`.

    Returns its outputs, an outline of every rank's, and if they are to be gathered their tensors.
    """
    module, call, members = vars(replica)["_ddp_origin"]
    model, parameters, buffers = _models[module], members.parameters, members.buffers
    gpu, error = model.device.type == "cuda", None
    sums = _sums_of(parameters) if model.watch.is_due(module.training) else None
    shapes = [buffer.shape for buffer in buffers]
    inputs, thorough = _tensors_in(chunk), model.calls <= 3
    marks = _input_marks(inputs, thorough)
    try:
        with model.written.watching(members.layers, parameters):
            packed = _run_replica(replica, chunk, gpu, idle)
    except Exception as caught:  # DataParallel raised it in the caller, so every rank does
        error, packed = caught, _Packer(None)
    mine = packed.tensors
    if model.calls <= 3 or model.calls % 100 < 2:
        model.check_for_leaks(mine, _tensors_in(chunk) + call.anchors)

    model.edited |= {k for k, mark in enumerate(_input_marks(inputs, thorough)) if mark != marks[k]}
    outline = packed.skeleton, [t.requires_grad for t in mine], model.edited
    hooked = _any_hooked(parameters)  # perhaps on rank 0 alone, by a tracker
    resized = {k: buffer.shape for k, buffer in enumerate(buffers) if buffer.shape != shapes[k]}
    report = batch, error and _portable(error), _random_news(gpu), hooked, model.written.among(parameters)
    sent = [*(mine if gather else ()), *_sent_along(buffers)]
    reports, rows = _meet_and_gather("a forward pass", (*report, resized, sums, outline), sent, model.device)
    batches, errors, news, all_hooked, all_written, all_resized, all_sums, outlines = zip(*reports)
    _compare_sums(parameters, all_sums)
    if any(all_hooked):
        call.backward.reducer = None
    if any(other != batch for other in batches):
        _stop(f"the ranks held different batches, {' and '.join(map(str, batches))}.")
    _follow_rank_zero(news[0], gpu)
    for k in set(chain(*all_resized)) if rank() != 0 else ():  # as the observers of quantisation do
        buffers[k].data = buffers[k].new_empty(all_resized[0].get(k, shapes[k]))
    _take_over(buffers, rows[0])
    _copy_from_rank_zero([parameters[k] for k in sorted(set(chain(*all_written)))])
    for failure in (error, *errors):
        if failure is not None:
            raise failure
    return packed, outlines, rows


def _apply_replicas(replicas: Sequence[nn.Module], inputs: Sequence[Any], kwargs: Sequence[Any]) -> list[Any]:
    """Runs this rank's chunk, and returns the output of every chunk."""
    replica, count = replicas[0], len(replicas)
    if count > world_size() or any(other is not replica for other in replicas):
        _stop(f"the program asks for {count} replicas of one model, and there are {world_size()} ranks.")
    module, call, _ = vars(replica)["_ddp_origin"]
    device, idle = _models[module].device, rank() >= count
    chunks = list(zip(inputs, kwargs))
    # On a GPU, layers outside the model may round differently from one rank to the next.
    _expect_same(
        [tensor for chunk in (chunks[0], chunks[-1]) for tensor in _tensors_in(chunk)[:8]],
        2e-2 if device.type == "cuda" else 1e-4,
        "the ranks held different batches. Look for a random generator that is seeded from the clock or not "
        "at all, or for data in the order of a set or a folder listing.",
    )
    own = _refill(chunks[0 if idle else rank()], _own_inputs(call, chunks, device))
    shapes = [[tuple(tensor.shape) for tensor in _tensors_in(chunk)] for chunk in chunks]
    packed, outlines, rows = _run_own_chunk(replica, own, f"of shapes {shapes}", idle, gather=True)
    mine, (skeletons, tracked, edited), rows = packed.tensors, zip(*outlines), rows[:count]
    _share_edits([_tensors_in(chunk) for chunk in chunks], edited, device)
    for k in range(max(map(len, rows))):
        if any(k < len(flags) and flags[k] for flags in tracked[:count]):
            parts = _Join.apply(call, [row[k] for row in rows], mine[k].to(device), *call.anchors)
            for row, part in zip(rows, parts):
                row[k] = part
    return [_Unpacker(skeleton, row).load() for skeleton, row in zip(skeletons, rows)]

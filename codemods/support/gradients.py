"""Adding up the replicas' gradients, as DataParallel did.

In an ordinary backward pass torch's DistributedDataParallel does it, in buckets and while the pass is still
running. It cannot serve autograd.grad, create_graph or gradient hooks, so those take a plain all-reduce.
"""

from __future__ import annotations

import inspect
import weakref
from operator import attrgetter
from typing import Any, Callable, ClassVar, Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .job import world_size
from .meeting import _meet, _stop
from .transfers import _group_for


class _Trainable(torch.nn.Module):
    """Shows DistributedDataParallel just the parameters that are being trained."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(parameters)

    def forward(self) -> None:
        pass


def _any_hooked(parameters: Sequence[torch.Tensor]) -> bool:
    """A hook must see the sum, which DistributedDataParallel has only at the end of the pass."""
    kinds = (
        kind for kind in ("_backward_hooks", "_post_accumulate_grad_hooks") if hasattr(torch.Tensor, kind)
    )
    return any(any(map(attrgetter(kind), parameters)) for kind in kinds)


class _Reducer:
    """DistributedDataParallel for one set of parameters, prepared anew for each backward pass.

    The first pass goes without it, to learn whether the model uses re-entrant checkpointing, which it
    cannot serve.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.parameters, self.shapes = parameters, [parameter.shape for parameter in parameters]
        self.ddp: Any = None
        self.tried = self.reentrant = False
        self.task = -1
        self.passes = 0

    def is_outgrown(self) -> bool:
        return self.shapes != [parameter.shape for parameter in self.parameters]

    def build_if_useful(self) -> None:
        if self.ddp is None and self.tried and not any(_meet("starting DDP", self.reentrant)):
            known = inspect.signature(DistributedDataParallel.__init__).parameters
            options: dict[str, Any] = {"init_sync": False} if "init_sync" in known else {}
            group = _group_for(self.parameters[0].device)
            self.ddp = DistributedDataParallel(_Trainable(self.parameters), process_group=group, **options)

    def prepare(self, task: int) -> None:
        if task == self.task:
            return
        self.task, self.passes = task, self.passes + 1
        if self.passes == 2:  # when the ranks agree on the order of the buckets
            _meet("a backward pass")
        # Queued before DistributedDataParallel's own wait, which would hang on a rank that strayed.
        engine: Any = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: _meet("the end of a backward pass"))
        with torch.enable_grad():
            self.ddp()


class _Backward:
    """The state of the backward pass through one call of a model."""

    def __init__(self, call: _Call, parameters: list[torch.Tensor]) -> None:
        self.call: Any = weakref.ref(call)  # the call holds the gates, and the gates hold this
        self.parameters = parameters
        self.reducer: _Reducer | None = None
        self.task = -1  # the pass that came in through the gathered outputs
        self.uses_reducer = False
        self.waiting: set[int] = set()  # the gates that this pass has yet to reach
        self.early: dict[int, Sequence[torch.Tensor]] = {}  # from the inner passes of checkpointing

    def begin(self) -> None:
        task = torch._C._current_graph_task_id()
        if task == self.task:
            return
        gates = self.call().gates()
        self.task, self.waiting, self.early = task, set(range(len(gates))), {}
        self.uses_reducer = False
        if self.reducer is not None and self.fills_every_grad():
            self.reducer.tried = True
            if self.reducer.ddp is not None:
                self.uses_reducer = True
                self.reducer.prepare(task)
        # Autograd runs older nodes last, which would hold all gradients back until the pass is over.
        for gate in gates:
            if hasattr(gate, "_set_sequence_nr"):
                gate._set_sequence_nr(2**62 if self.uses_reducer else gate.age)

    def fills_every_grad(self) -> bool:
        parameters = self.parameters
        if torch.is_grad_enabled() or _any_hooked(parameters) or not all(p.requires_grad for p in parameters):
            return False
        try:
            return all(map(torch._C._will_engine_execute_node, self.call().accumulators))
        except RuntimeError:  # what torch answers under autograd.grad
            return False


class _Function(torch.autograd.Function):
    apply: ClassVar[Callable[..., Any]]


class _Gate(_Function):
    """Stands between some parameters and a replica. An unused one gets zeros, as under DataParallel."""

    @staticmethod
    def forward(ctx: Any, way_back: _Backward, index: int, *parameters: torch.Tensor) -> Any:
        ctx.way_back, ctx.index, ctx.parameters = way_back, index, parameters
        ctx.set_materialize_grads(False)
        ctx.age = ctx._sequence_nr() if hasattr(ctx, "_sequence_nr") else 0
        return tuple(parameter.detach() for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *arrived: Any) -> Any:
        way_back = ctx.way_back
        grads = [torch.zeros_like(p) if grad is None else grad for p, grad in zip(ctx.parameters, arrived)]
        inner = torch._C._current_graph_task_id() != way_back.task
        if inner and way_back.uses_reducer:
            _stop("re-entrant checkpointing began after the first step. Pass use_reentrant=False.")
        if ctx.index not in way_back.waiting:
            _stop(
                "a gradient reached a replica without passing through its outputs. Return every tensor "
                "that the loss needs from forward(), and call backward() outside the wrapped model."
            )
        if ctx.index in way_back.early:
            grads = [a + b for a, b in zip(grads, way_back.early.pop(ctx.index))]
        if inner:
            way_back.early[ctx.index] = grads
            if way_back.reducer is not None:
                way_back.reducer.reentrant = True
            return (None,) * (2 + len(grads))
        way_back.waiting.remove(ctx.index)
        if way_back.uses_reducer:  # it takes the mean, and DataParallel took the sum
            return (None, None, *torch._foreach_mul([grad.to_dense() for grad in grads], world_size()))
        flat = torch.cat([grad.to_dense().reshape(-1) for grad in grads])
        total = _sum_over_ranks(flat, way_back.call()).split([grad.numel() for grad in grads])
        sums = [part.view(grad.shape).to(grad.dtype) for part, grad in zip(total, grads)]
        return (None, None, *(s.to_sparse(1) if grad.is_sparse else s for s, grad in zip(sums, grads)))


class _Call:
    """One call of a model, on as many ranks as it has chunks of input."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self.backward = _Backward(self, parameters)
        self.gated: dict[int, torch.Tensor] = {}
        # One output of each gate. Whatever is gathered depends on them, so every rank reaches every gate.
        self.anchors: list[torch.Tensor] = []
        for index, start in enumerate(range(0, len(parameters), 16)):
            group = parameters[start : start + 16]
            outputs = _Gate.apply(self.backward, index, *group)
            self.gated.update(zip(map(id, group), outputs))
            self.anchors.append(outputs[0])
        self.accumulators = [node for gate in self.gates() for node, _ in gate.next_functions]

    def gates(self) -> list[Any]:
        return [anchor.grad_fn for anchor in self.anchors]


class _Sum(_Function):
    """From a part on each rank to their sum, which all ranks hold."""

    @staticmethod
    def forward(ctx: Any, call: _Call | None, part: torch.Tensor, *anchors: torch.Tensor) -> Any:
        ctx.call, ctx.anchors = call, len(anchors)
        _meet(f"a sum of {part.numel()} values")
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=_group_for(total.device))
        return total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if ctx.call is not None:
            ctx.call.backward.begin()
        return (None, _Spread.apply(ctx.call, grad), *[None] * ctx.anchors)


class _Spread(_Function):
    """From a value that all ranks hold to each rank's own use of it: the reverse of _Sum."""

    @staticmethod
    def forward(ctx: Any, call: _Call | None, value: torch.Tensor) -> Any:
        ctx.call = call
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return None, _sum_over_ranks(grad, ctx.call)


def _sum_over_ranks(part: torch.Tensor, call: _Call | None) -> Any:
    return _Sum.apply(call, part, *(call.anchors if call else ()))

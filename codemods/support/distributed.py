"""DistributedDataParallel that takes a whole batch and returns the whole output."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from typing import Any, Callable, ClassVar, Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .exchange import _exchange, _stop
from .job import _Job, is_distributed
from .launcher import _started_by_torchrun
from .splitting import _SplitCall
from .wrapper import _can_split, _hide_from_compiler, _Wrapper


class _Anchor(torch.autograd.Function):
    """Makes backward reach every parameter. An unused one gets zeros, as it did under DataParallel."""

    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    def forward(ctx: Any, on_backward: Callable[[], Any] | None, *parameters: torch.Tensor) -> Any:
        ctx.on_backward = on_backward
        return torch.empty(0, device=_Job.device)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        ctx.on_backward()
        return (None,) * len(ctx.needs_input_grad)


class _Uncompiled:
    """A context manager that torch.compile does not trace, around a block that it may."""

    def __init__(self, context: Any) -> None:
        self.context = context

    def __enter__(self) -> Any:
        return self.context.__enter__()

    def __exit__(self, *error: Any) -> Any:
        return self.context.__exit__(*error)


class _Distributed(_Wrapper, DistributedDataParallel):  # type: ignore[misc]
    """Runs this rank's chunk of a batch and returns all ranks' outputs, so all compute the same loss."""

    require_backward_grad_sync, _nodes, _hook = True, None, None

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        outputs: list[Any] = []
        with _Uncompiled(self._splitting(inputs, kwargs, outputs)) as run:
            outputs.append(run())
        return outputs.pop()

    @contextmanager
    def _splitting(self, inputs: Any, kwargs: Any, outputs: list[Any]) -> Iterator[Callable[[], Any]]:
        """Yields a function that runs this rank's chunk. Then gathers what the block has put in `outputs`."""
        if not _can_split():
            yield self._on_whole_batch(inputs, kwargs)
            return
        call = _SplitCall(self.module, self.dim)
        inputs, kwargs = call.scatter((inputs, kwargs))
        trained = [p for p in call.parameters if p.requires_grad] if torch.is_grad_enabled() else []
        if trained:
            self._register(trained)
        on_backward = functools.partial(self._expect_gradients, self._nodes, self.require_backward_grad_sync)
        # An anchor from before the forward pass runs last in backward, when no rank can fail any more.
        call.anchor = _Anchor.apply(on_backward, *trained) if _Job.shares_errors else None
        with call.running(lambda: call.describe(outputs[0])), self._around(self.module, False) as forward:
            yield functools.partial(forward if trained else self.module, *inputs, **kwargs)
        call.anchor = call.anchor if _Job.shares_errors else _Anchor.apply(on_backward, *trained)
        outputs[0] = call.gather(outputs[0])

    def _register(self, trained: list[Any]) -> None:
        """Starts DDP, and again after the script has frozen, replaced or moved parameters."""

        def nodes() -> Any:
            anchor = _Anchor.apply(None, *trained)  # in older torch, its grad_fn goes when it does
            return anchor.grad_fn.next_functions, [p.shape for p in trained]

        if nodes() != self._nodes:
            own = self.__getstate__()
            vars(self).clear()  # frees the earlier reducer and its hooks
            # The weights are equal already, and a broadcast would spoil a graph that has used them.
            options: Any = {"init_sync": False} if torch.__version__ >= "2.7" else {}
            DistributedDataParallel.__init__(self, nn.ParameterList(trained), **options)
            added = {*vars(self), "_nodes", "_of_this_job"} - {*own, "require_backward_grad_sync"}
            vars(self).update(own, _nodes=nodes(), _of_this_job=added)
            if self._hook:
                DistributedDataParallel.register_comm_hook(self, *self._hook)

    @contextmanager
    def _around(self, function: Any, synchronize: bool) -> Iterator[Callable[..., Any]]:
        """Yields DDP's forward(), which calls `function`. It expects a backward pass if `synchronize`."""
        own = {"device_ids": self.device_ids, "require_backward_grad_sync": self.require_backward_grad_sync}
        vars(self).update(module=function, device_ids=[], require_backward_grad_sync=synchronize)
        try:
            yield functools.partial(DistributedDataParallel.forward, self)
        finally:
            vars(self).update(own)
            vars(self).pop("module", None)

    def _expect_gradients(self, nodes: Any, synchronize: bool) -> None:
        """DDP reduces one backward pass for each forward pass, so each backward pass runs an empty one."""
        if nodes is not self._nodes:
            _stop("parameters were frozen between a forward and its backward. Wrap with ddp.DataParallel.")
        if _Job.debug or _Job.shares_errors:
            _exchange("a backward pass", sync_rng=False)
        with torch.enable_grad(), self._around(lambda _: None, synchronize) as forward:
            forward(None)

    def _hide(self) -> None:
        _hide_from_compiler(_Distributed, "forward", recursive=False)
        _hide_from_compiler(_Uncompiled, "__enter__", "__exit__")

    def _takes_shards(self) -> bool:
        return self.dim == 0

    def register_comm_hook(self, state: Any, hook: Any) -> None:
        self._hook = state, hook
        if self._nodes:
            DistributedDataParallel.register_comm_hook(self, state, hook)


def parallelize(module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> Any:
    """DistributedDataParallel under torchrun, and else nn.DataParallel."""
    if _started_by_torchrun() and not torch.distributed.is_initialized():
        raise RuntimeError("This script does not call ddp_support.setup(), so it cannot run under torchrun.")
    if not is_distributed() or hasattr(device_ids, "is_one_gpu"):
        return nn.DataParallel(module, device_ids, None if is_distributed() else output_device, dim)
    return _Distributed(module.to(_Job.device) if len(device_ids or ()) == 1 else module, dim)

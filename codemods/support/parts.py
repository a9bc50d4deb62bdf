"""Splitting the model of a script that was written for one GPU, with the same results."""

from __future__ import annotations

import copy
import functools
import warnings
import weakref
import zlib
from typing import Any, Callable, ClassVar, Collection

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .calls import _chunk_sizes
from .chunks import _leaves, _map
from .distributed import _Distributed
from .exchange import _exchange, _stop
from .job import _in_lockstep, _Job, is_distributed, rank
from .launcher import _started_by_torchrun
from .optimizers import _averaged
from .sync_norm import _is_batch_norm, _whole_batch_statistics
from .trial import _is_empty, _why_not_split
from .wrapper import _can_split, _hide_from_compiler

_PLAIN = bool, int, float, str, type(None), torch.device, torch.dtype


class _Gradients:
    """Leaves each optimizer the gradients that it got on one GPU. Parameters are known by their ids."""

    split: ClassVar[weakref.WeakValueDictionary[int, Any]] = weakref.WeakValueDictionary()
    unused: ClassVar[set[int]] = set()  # DDP gives them zeros, where one GPU left None
    unreduced: ClassVar[set[int]] = set()  # were used without DDP since the last step
    notice: str | None = ""  # why a module was not split; None once that has been looked at

    @staticmethod
    def watch(parameter: Any) -> None:
        key, reference = id(parameter), weakref.ref(parameter)

        @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
        def note(grad: Any) -> None:
            if grad is not None:
                _Gradients.unused.discard(key)
            elif reference().grad is None:  # type: ignore[union-attr]
                _Gradients.unused.add(key)

        _Gradients.split[key] = parameter
        parameter.register_hook(note)

    @staticmethod
    def settle(parameters: list[Any], result: Any = None) -> Any:
        parameters = [p for p in parameters if id(p) in _Gradients.split]
        unused = _exchange("the gradients", [id(p) in _Gradients.unused for p in parameters])
        for parameter, *on_each_rank in zip(parameters, *unused):
            if parameter.grad is None or (all(on_each_rank) and not parameter.grad.any()):
                parameter.grad = None
            elif id(parameter) in _Gradients.unreduced:
                parameter.grad.detach().copy_(_averaged(parameter.grad.detach()))
        _Gradients.unreduced.difference_update(map(id, parameters))
        return result


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if not _can_split():
        return None
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if _Gradients.notice:
        sizes = [p.numel() * (1 if id(p) in _Gradients.split else -1) for p in parameters if p.requires_grad]
        if sum(sizes) < 0:
            warnings.warn(f"Every rank runs most of the model whole. {_Gradients.notice}", stacklevel=1)
        _Gradients.notice = None
    if closure := kwargs.get("closure", args[1] if len(args) > 1 else None):
        return args[:1], {**kwargs, "closure": lambda: _Gradients.settle(parameters, closure())}
    return _Gradients.settle(parameters)


class _Body(nn.Module):
    """Shows DDP the layers of a module, whose own hooks must not run again."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        vars(self).update({name: vars(module)[name] for name in ("_modules", "_parameters", "_buffers")})

    def forward(self, run: Callable[..., Any], *chunks: Any) -> Any:
        return run(*chunks)


def _state_of(layers: list[Any]) -> list[Any]:
    buffers = (it for layer in layers if not _is_batch_norm(layer) for it in layer.buffers(recurse=False))
    versions = [(id(it), it.is_inference() or it._version) for it in buffers]
    return [[*map(id, vars(layer).values())] for layer in layers] + versions


class _Part:
    """A module's forward(). It runs this rank's chunk if that gives the same, and else the whole batch."""

    def __init__(self, module: nn.Module, name: str) -> None:
        functools.update_wrapper(self, module.forward, (*functools.WRAPPER_ASSIGNMENTS, "__code__"))
        self.module, self.name, self.own = module, name, vars(module).get("forward")
        self.plain, self.calls, self.is_doubted, self.was_split = module.forward, 0, False, False
        self.wrapper: Any = None
        self.lengths: set[int] = set()
        self.passed: set[int] = set()
        self.failed: dict[Any, str] = {}

    def scriptable(self) -> Any:
        """For torch.jit.script: a plain copy with the same tensors."""
        shared = *self.module.parameters(), *self.module.buffers()
        return copy.deepcopy(self.module, {id(it): it for it in shared})

    def state(self) -> Any:
        """Copies and pickles are of the plain module."""
        state = dict(getattr(type(self.module), "__getstate__", vars)(self.module))
        del state["__getstate__"], state["__prepare_scriptable__"]
        if state.get("forward") is self:
            state.update(forward=self.own) if self.own else state.pop("forward")
        return state

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        is_recomputed = torch._C._current_graph_task_id() != -1
        if is_recomputed and self.was_split:
            _stop(f"{self.name} was split inside a gradient checkpoint. Checkpoint only what is inside it.")
        self.was_split = False
        if is_recomputed or not _can_split():
            return self.plain(*args, **kwargs)
        given = _leaves((args, kwargs))
        length = next((len(it) for it in given if torch.is_tensor(it) and it.ndim and len(it) > 1), 0)
        batch = [*{id(it): it for it in given if torch.is_tensor(it) and it.shape[:1] == (length,)}.values()]

        def forward(rows: list[Any]) -> Any:
            new = dict(zip(map(id, batch), rows))
            own_args, own_kwargs = _map(lambda it: new.get(id(it), it), (args, dict(kwargs)))
            return self.plain(*own_args, **own_kwargs)

        if all(_chunk_sizes(length)):
            if not (reason := self._obstacle(forward, given, batch)):
                self.was_split = True
                return self._split(forward, batch)
            if _Gradients.notice is not None and torch.is_grad_enabled():
                _Gradients.notice = f"{self.name} cannot be split: {reason}."
        elif _Gradients.notice == "" and torch.is_grad_enabled():
            _Gradients.notice = f"{self.name} is given no batch with a chunk for each rank."
        if self.wrapper and torch.is_grad_enabled():
            _Gradients.unreduced.update(map(id, self.module.parameters()))
        return self.plain(*args, **kwargs)

    def _obstacle(self, forward: Any, given: list[Any], batch: list[Any]) -> str:
        """A trial decides for each new kind of call, and now and then again."""
        length, tensors = len(batch[0]), filter(torch.is_tensor, given)
        self.lengths.update([length] if len(self.lengths) < 16 else [])  # a graph has another each time
        shapes = ((it.ndim, it.shape[:1] == (length,), it.requires_grad) for it in tensors)
        kind: Any = self.module.training, torch.is_grad_enabled(), length in self.lengths and length
        kind += (*map(type, given), *shapes)
        if kind in self.failed:
            return self.failed[kind]
        layers = list(self.module.modules())
        if any(it._forward_hooks or it._forward_pre_hooks for it in layers[1:]):
            return "a layer in it has a hook"
        if odd := [it for it in given if not (isinstance(it, (torch.Tensor, *_PLAIN)) or _is_empty(it))]:
            return f"it is given a {type(odd[0]).__name__}"
        tensors_used = (
            *self.module.parameters(),
            *self.module.buffers(),
            *(it for it in batch if it.requires_grad),
        )
        if any(it.device != _Job.device for it in tensors_used):
            return f"it is not on {_Job.device}"
        values = *given, *(it for layer in layers for it in vars(layer).values())
        key = hash((kind, *[it for it in values if isinstance(it, _PLAIN)]))
        self.calls += 1
        is_due = self.is_doubted or self.calls & (self.calls - 1) == 0 or self.calls % 128 == 0
        if key in self.passed and not is_due:
            return ""
        reason = _why_not_split(self.module, forward, batch, is_repeat=key in self.passed)
        reason = str(max(_exchange(f"a trial of {self.name}", reason)))
        if reason and key in self.passed and self.is_doubted:  # once may be a tie that rounding tipped over
            self._give_up(reason)
        self.is_doubted = bool(reason) and key in self.passed
        if not reason:
            self.passed.add(key)
        elif not self.is_doubted:
            self.failed[kind] = reason
        return reason

    def _give_up(self, reason: str) -> None:
        remedy = f"Pass whole=[{self.name!r}] to distribute()."
        _stop(f"{self.name} was split between the ranks, but now {reason}. {remedy}")

    def _split(self, forward: Any, batch: list[Any]) -> Any:
        def run(*chunks: Any) -> Any:
            moved, size, layers = iter(chunks), _chunk_sizes(len(batch[0]))[0], list(self.module.modules())
            rows = [next(moved) if it.device == _Job.device else it.split(size)[rank()] for it in batch]
            if rank() != 0 and _Job.device.type == "cuda":  # a seeded script would repeat rank 0's masks
                torch.cuda.manual_seed(zlib.crc32(bytes(torch.cuda.get_rng_state().numpy()), rank()))
            state = _state_of(layers)
            with _whole_batch_statistics(self.module):
                outputs = forward(rows)
            if state != _state_of(layers):
                self._give_up("it keeps state")
            return outputs

        for parameter in self.module.parameters() if torch.is_grad_enabled() else ():
            if parameter.requires_grad and id(parameter) not in _Gradients.split:
                _Gradients.watch(parameter)
        self.wrapper = self.wrapper or _Distributed(_Body(self.module), 0)
        return self.wrapper.forward(run, *(it for it in batch if it.device == _Job.device))


@functools.lru_cache(maxsize=None)
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def distribute(model: Any, whole: Collection[str] = ()) -> None:
    """Under torchrun, splits each batch in the largest parts of `model` that treat each sample by itself.

    The rest, such as a loss, runs on the whole batch, and so do the modules that `whole` names.
    """
    if _started_by_torchrun() and not torch.distributed.is_initialized():
        raise RuntimeError("This script does not call ddp_support.setup(), so it cannot run under torchrun.")
    if not (is_distributed() and _in_lockstep() and isinstance(model, nn.Module)):
        return
    _watch_optimizers()
    _hide_from_compiler(_Part, "forward")
    model = getattr(model, "_orig_mod", model)
    for name, module in model.named_modules(prefix=type(model).__name__):
        is_large = module is model or any(next(it.parameters(), None) is not None for it in module.children())
        is_plain = not isinstance(module, torch.jit.ScriptModule) and "__getstate__" not in vars(module)
        if is_large and is_plain and not any(f"{it}.".startswith(f"{name}.") for it in whole):
            part = _Part(module, name)
            vars(module).update(forward=part, __getstate__=part.state, __prepare_scriptable__=part.scriptable)

"""Records each step: its loss, the gradients that went into it and the state that came out."""

from __future__ import annotations

import atexit
import numbers
import weakref
from typing import Any, Iterable

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..hooks import Function, wrap
from ..sketches import precision, signs, sketch, tensors_in
from . import models, randomness, stopwatch, trace
from .trace import REQUEST, Progress


class _Step:
    """What has happened since the last step. Tensors are known by their id."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.eps = 0.0
        self.gradients: dict[int, Any] = {}
        self.unchanged: list[tuple[Tensor, str]] = []  # parameters that a hand-written update may move next
        self.optimizer: Any = None  # the outermost one that is in its step()


class _Run:
    step = _Step()
    in_backward = False
    has_started = False


_optimized: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_nudged: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def install() -> None:
    if trace.in_program():
        wrap(torch.autograd, "backward", _backward)
        wrap(torch.autograd, "grad", _grad)
        wrap(torch.optim.Optimizer, "__init__", _note_optimizer)
        register_optimizer_step_pre_hook(_before_step)
        register_optimizer_step_post_hook(_after_step)
        models.before_call.append(_before_call)
        atexit.register(_finish)


def _note_optimizer(initialise: Function, /, *args: Any, **kwargs: Any) -> None:
    Progress.began = True
    initialise(*args, **kwargs)


def _is_in_training_loop() -> bool:
    """False in a model's inner loop, and in the backward passes that checkpointing nests."""
    inner = randomness.thread.busy or _Run.in_backward or torch._C._current_graph_task_id() != -1
    return not inner and trace.in_program() and not torch._C._are_functorch_transforms_active()


def _before_call(model: torch.nn.Module) -> None:
    _notice_hand_written_step()
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    _nudge(p for p in torch.nn.Module.parameters(model) if id(p) not in _nudged)


def _nudge(parameters: Iterable[Tensor]) -> None:
    """Moves each weight by a few units in the last place, to learn what rounding does to this program."""
    for parameter in tensors_in(list(parameters)) if REQUEST["nudge"] else ():
        if parameter.requires_grad and parameter.layout == torch.strided:
            _nudged[id(parameter)] = parameter
            pattern = signs(parameter.numel(), Progress.steps % 2).view(parameter.shape).to(parameter.device)
            units = REQUEST["nudge"] if precision(parameter) < 1e-4 else 1
            parameter.data.addcmul_(
                parameter.data, pattern.to(parameter.dtype), value=units * precision(parameter)
            )


def _differentiate(run: Function, outputs: Any, args: Any, kwargs: Any) -> Any:
    _notice_hand_written_step()
    _stop_if_done()
    trace.note_work()
    if not _Run.has_started:
        _Run.has_started = True
        parameters = {name: sketch(tensor) for name, tensor in models.named_tensors()[0].items()}
        trace.write("start", parameters=parameters)
    _Run.in_backward = True
    try:
        return run(outputs, *args, **kwargs)
    finally:
        _Run.in_backward = False


def _note_loss(outputs: Any) -> None:
    for loss in tensors_in(outputs):
        if loss.numel() == 1 and loss.is_floating_point():
            _Run.step.losses.append(loss.detach().item())
            _Run.step.eps = max(_Run.step.eps, precision(loss))


def _backward(backward: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_in_training_loop():
        return backward(tensors, *args, **kwargs)
    _differentiate(backward, tensors, args, kwargs)
    _note_loss(tensors)
    if _Run.step.optimizer is not None:  # it was given a closure
        _Run.step.gradients = _gradients_of(_Run.step.optimizer)
    else:
        with stopwatch.paused():
            parameters = models.named_tensors()[0].values()
            _expect_hand_written_step([(p, p.grad) for p in parameters if p.is_leaf])
    return None


def _grad(grad: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_in_training_loop():
        return grad(outputs, inputs, *args, **kwargs)
    inputs = (
        inputs if isinstance(inputs, (Tensor, dict)) or not isinstance(inputs, Iterable) else tuple(inputs)
    )
    result = _differentiate(grad, outputs, (inputs, *args), kwargs)
    pairs = zip(inputs if isinstance(inputs, tuple) else (inputs,), result)
    weights = [(tensor, slope) for tensor, slope in pairs if isinstance(tensor, torch.nn.Parameter)]
    if weights:
        _note_loss(outputs)
        _expect_hand_written_step(weights)
    return result


@stopwatch.paused()
def _expect_hand_written_step(pairs: Iterable[tuple[Tensor, Tensor | None]]) -> None:
    """Records the gradients now: an update without an optimizer only shows later, as new values."""
    step = _Run.step
    step.unchanged = []
    for parameter, gradient in pairs:
        if gradient is not None and id(parameter) not in _optimized:
            step.gradients[id(parameter)] = sketch(gradient)
            step.unchanged.append((parameter, repr(sketch(parameter))))


@stopwatch.paused()
def _notice_hand_written_step() -> None:
    if any(repr(sketch(parameter)) != before for parameter, before in _Run.step.unchanged):
        _record(_Run.step.gradients, [], None)


def _parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@stopwatch.paused()
def _gradients_of(optimizer: Any) -> dict[int, Any]:
    return {id(p): None if p.grad is None else sketch(p.grad) for p in _parameters_of(optimizer)}


def _before_step(optimizer: Any, *_: Any) -> None:
    if _Run.step.optimizer is None and _is_in_training_loop():
        _stop_if_done()
        _optimized.update({id(parameter): parameter for parameter in _parameters_of(optimizer)})
        _Run.step.optimizer, _Run.step.unchanged = optimizer, []
        _Run.step.gradients = _gradients_of(optimizer)


def _after_step(optimizer: Any, *_: Any) -> None:
    if optimizer is _Run.step.optimizer:
        settings = [
            {name: repr(value) for name, value in group.items() if isinstance(value, (numbers.Real, tuple))}
            for group in optimizer.param_groups
        ]
        _record(_Run.step.gradients, _parameters_of(optimizer), settings)


@stopwatch.paused()
def _record(gradients: dict[int, Any], optimized: list[Tensor], settings: Any) -> None:
    parameters, buffers = models.named_tensors()
    named = set(map(id, parameters.values()))
    for index, parameter in enumerate(optimized):
        if id(parameter) not in named:
            parameters[f"parameter {index} of the optimizer"] = parameter
    step, _Run.step = _Run.step, _Step()
    trace.write(
        "step",
        loss=sum(step.losses) if step.losses else None,
        clock=stopwatch.read(),
        eps=step.eps,
        settings=settings,
        gradients={name: gradients[id(p)] for name, p in parameters.items() if id(p) in gradients},
        parameters={name: sketch(tensor) for name, tensor in parameters.items()},
        buffers={name: sketch(tensor) for name, tensor in buffers.items()},
    )
    Progress.steps += 1
    trace.expect_progress()
    _nudge(parameter for parameter in parameters.values() if gradients.get(id(parameter)))


def _stop_if_done() -> None:
    """Called before the next backward pass, so that validation and saving after the last step still run."""
    if Progress.steps >= REQUEST["steps"]:
        trace.stop()


def _finish() -> None:
    if trace.in_program():
        _notice_hand_written_step()
        trace.write("end")

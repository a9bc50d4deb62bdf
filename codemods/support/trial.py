"""Testing whether a module treats each sample by itself, on a batch and on chunks of it."""

from __future__ import annotations

import copy
import io
import re
from collections import deque
from contextlib import contextmanager, redirect_stdout
from itertools import islice
from typing import Any, Callable, Iterator

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .calls import _chunk_sizes, _is_cache
from .chunks import _leaves, _map
from .job import _in_mode, _Job
from .randomness import _rng_state, _set_rng_state
from .sync_norm import _is_batch_norm, _normalize, _whole_batch_statistics

_DRAWS = r"randn?(_like)?|bernoulli_?|uniform_|normal_"
_IN_PLACE = r"[a-z]\w*_|__(set|setitem|iadd|isub|imul|itruediv)__"
_EXPORTS = r"numpy|tolist|__(array|repr|reduce_ex)__"
_INDEXES = r"__[gs]etitem__|(index|scatter|take|gather)\w*"
_WITH_DROPOUT = r"scaled_dot_product_attention|multi_head_attention_forward|lstm|gru|rnn_(tanh|relu)"


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _tensors(value: Any) -> list[Any]:
    return [it for it in _leaves(value) if torch.is_tensor(it)]


def _is_empty(value: Any) -> bool:
    return isinstance(value, (tuple, list, dict)) and not value


def _random_state() -> tuple[bytes, Any]:
    return _rng_state(), _Job.device.type == "cuda" and torch.cuda.get_rng_state().tolist()


def _contents(holder: Any) -> list[Any]:
    return list(holder.values() if isinstance(holder, dict) else holder)


def _holders(module: nn.Module) -> list[Any]:
    """Where forward() could keep something: in a layer, in an object that one holds, or their containers."""
    found, seen = [vars(module)], {id(module)}
    for holder in islice(found, 100_000):
        for it in _contents(holder):
            is_container = isinstance(it, (dict, list, set, deque))
            is_held = isinstance(holder, dict) and "_modules" in holder and not callable(it)
            is_object = is_held and hasattr(it, "__dict__") and not isinstance(it, (torch.Tensor, type(re)))
            if id(it) not in seen and (is_container or is_object or isinstance(it, nn.Module)):
                seen.add(id(it))
                found.append(it if is_container else vars(it))
    return found


@contextmanager
def _undone(module: nn.Module) -> Iterator[None]:
    """Undoes what the code inside does to a module and the generators. It is an error if it leaves state."""
    holders = [(it, _contents(it), copy.copy(it)) for it in _holders(module)]
    held = (it for _, items, _ in holders for it in items if torch.is_tensor(it) and not it.requires_grad)
    values = [(it, it.clone()) for it in held if not (isinstance(it, nn.Parameter) or it.is_sparse)]
    statistics = {id(it) for layer in filter(_is_batch_norm, module.modules()) for it in layer.buffers()}
    (state, gpu_state), printed = _random_state(), io.StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:
        changed = [(it, old) for it, items, old in holders if [*map(id, _contents(it))] != [*map(id, items)]]
        for holder, old in changed:
            holder.clear()
            (holder.update if isinstance(holder, (dict, set)) else holder.extend)(old)
        written = [(it, old) for it, old in values if not it.nan_to_num().equal(old.nan_to_num())]
        for tensor, old in written:
            tensor.data = tensor.data.copy_(old) if tensor.shape == old.shape else old
        _set_rng_state(state)
        if gpu_state:
            torch.cuda.set_rng_state(torch.tensor(gpu_state, dtype=torch.uint8, device="cpu"))
    _require(not changed and all(id(it) in statistics for it, _ in written), "it keeps state")
    _require(not printed.getvalue(), "it prints")


class _Trial(TorchFunctionMode):
    """One run without dropout. A chunk gets the `whole` run's other random numbers and BatchNorm sums."""

    def __init__(self, length: int, rows: slice, whole: _Trial | None = None) -> None:
        self.length, self.rows, self.whole = length, rows, whole
        self.state: Any = None  # of the generators; only the draws that are replayed may move it
        self.draws: list[Any] = []
        self.sums: list[Any] = []
        self.steps: list[Any] = []  # for each operation: its name, sizes in and out, and some of its result

    def normalize(self, *args: Any, **options: Any) -> Any:
        known, result = len(self.steps), _normalize(*args, total=self.total, **options)  # type: ignore[misc]
        del self.steps[known:]  # it mixes samples, but is synchronised
        return result

    def total(self, sums: Any) -> Any:
        self.sums.append(self.whole.sums[len(self.sums)] if self.whole else sums)
        _require(not self.whole or sums[0, 0] < self.sums[-1][0, 0], "its BatchNorm is not over the samples")
        return self.sums[-1]

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        given = _tensors((args, kwargs))
        are_own = (self._is_weight(it) and not it.grad_fn for it in given if it.requires_grad)
        _require(all(are_own), "it needs the gradient of a tensor that is neither its own nor of the batch")
        _require(kwargs.get("generator") is None, "it has a random generator of its own")
        _require(not (kwargs.get("sparse") or kwargs.get("max_norm")), "its embedding is sparse or clipped")
        if given and re.fullmatch(_IN_PLACE, name):
            _require(not self._is_weight(given[0]), "it writes to a parameter")
        if re.fullmatch(r"(feature_)?(alpha_)?dropout(\dd|_)?", name):
            return args[0]
        if re.fullmatch(_WITH_DROPOUT, name):
            args = [0.0 if isinstance(it, float) else it for it in args]
            kwargs = {key: 0.0 if key == "dropout_p" else it for key, it in kwargs.items()}
        if re.fullmatch(_DRAWS, name):
            return self._draw(lambda: function(*args, **kwargs))
        is_float = bool(given) and given[0].is_floating_point()
        _require(not (is_float and re.fullmatch(_EXPORTS, name)), "it passes values out of torch")
        if re.fullmatch(_INDEXES, name) and any(it.is_cuda and not it.is_floating_point() for it in given):
            on_cpu = _map(lambda it: it.cpu() if torch.is_tensor(it) else it, (args, kwargs))
            function(*on_cpu[0], **on_cpu[1])  # on a GPU, an index beyond the chunk would end the process
        result = function(*args, **kwargs)
        if "empty" in name:
            return result.zero_()
        for tensor in _tensors(result) if not re.fullmatch(r"new\w*|to|type_as", name) else ():
            self.steps.append((name, [it.numel() for it in given], tensor.numel(), self._sample(tensor)))
        return result

    def _is_weight(self, tensor: Any) -> bool:
        return not tensor.is_sparse and tensor.untyped_storage().data_ptr() in self.weights

    def _draw(self, draw: Callable[[], Any]) -> Any:
        state, result = _random_state(), draw()
        if self.whole:
            drawn = self.whole.draws[len(self.draws)]
            _require(drawn.shape[:1] == (self.length,), "it draws random numbers for the batch as a whole")
            result.copy_(drawn[self.rows].view_as(result))
            self.state = _random_state() if state == self.state else None
        self.draws.append(result.clone())
        return result

    def _sample(self, tensor: Any) -> Any:
        """A few values of each row."""
        if tensor.is_floating_point() and tensor.ndim and tensor.numel() and tensor.layout == torch.strided:
            rows = tensor.reshape(len(tensor), -1) if len(tensor) <= self.length else tensor.new_zeros(0, 1)
            return tensor.shape[1:], rows[:, :: rows.shape[1] // 64 | 1].clone()
        return None, ()

    def run(self, module: nn.Module, forward: Callable[[Any], Any], batch: list[Any]) -> list[Any]:
        self.weights = {it.untyped_storage().data_ptr() for it in module.parameters() if it.numel()}
        inputs = [it[self.rows].detach().clone() for it in batch]
        with _undone(module), _whole_batch_statistics(module, self.normalize):
            self.state = _random_state()
            with self:
                outputs = [it for it in _leaves(forward(inputs)) if it is not None]
            _require(self.whole is None or self.state == _random_state(), "it draws random numbers")
        are_same = (it.nan_to_num().equal(old[self.rows].nan_to_num()) for it, old in zip(inputs, batch))
        _require(all(are_same), "it edits its input")
        outputs = [it for it in outputs if not _is_empty(it)]
        outputs = [it for it in outputs if not (module.training and _is_cache(it))]  # generate() needs it
        for output in outputs:
            _require(torch.is_tensor(output), f"it returns a {type(output).__name__}")
            _require(output.shape[:1] == inputs[0].shape[:1], "it returns a value for the whole batch")
            _require(output.device == _Job.device, "it returns a tensor on another device")
        return outputs


def _are_close(first: Any, second: Any, limit: float) -> bool:
    if first.shape != second.shape:
        return False
    first, second = (torch.view_as_real(it) if it.is_complex() else it for it in (first, second))
    first, second = (it.double().nan_to_num(0, 0, 0) for it in (first, second))
    return bool((first - second).norm() <= limit * first.norm())


def _compare_steps(whole: _Trial, chunk: _Trial, limit: float | None) -> None:
    """The outputs alone would not show what a zero weight hides, or what this batch happens not to."""
    _require([it[0] for it in whole.steps] == [it[0] for it in chunk.steps], "it loops over the samples")
    for (name, given, made, (shape, rows)), (_, own_given, own_made, own) in zip(whole.steps, chunk.steps):
        is_reduced = given != own_given and made == own_made > 0
        has_rows = shape == own[0] and (len(rows), len(own[1])) == (whole.length, len(rows[chunk.rows]))
        differs = has_rows and limit is not None and not _are_close(rows[chunk.rows], own[1], limit)
        _require(not (is_reduced or differs), f"it mixes samples in `{name}`")


def _why_not_split(
    module: nn.Module, forward: Callable[[Any], Any], batch: list[Any], is_repeat: bool
) -> str:
    """Empty if the first and the last chunk give their rows of the batch's outputs.

    A repeat that fails ends the job, so it allows more for rounding.
    """
    length, size = len(batch[0]), _chunk_sizes(len(batch[0]))[0]
    whole = _Trial(length, slice(None))
    packages = {type(it).__module__.partition(".")[0] for it in module.modules()}
    try:
        with torch.no_grad(), _in_mode("each rank"):
            expected = whole.run(module, forward, batch)
            is_half = any(getattr(it[3][1], "dtype", 0) in (torch.half, torch.bfloat16) for it in whole.steps)
            limit = 0.05 if is_half else 0.005 if _Job.device.type == "cuda" else 1e-4  # TF32
            limit *= 4 if is_repeat else 1
            for first in (0, (length - 1) // size * size):
                chunk = _Trial(length, slice(first, first + size), whole)
                found = chunk.run(module, forward, batch)
                if packages - {"torch"} != {"transformers"}:  # it looks at a batch's masks to choose a kernel
                    _compare_steps(whole, chunk, None if is_repeat else limit)
                agree = (_are_close(a[chunk.rows], b, limit) for a, b in zip(expected, found))
                _require(len(expected) == len(found) and all(agree), "it mixes samples")
    except Exception as error:  # if the batch is to blame, the real call raises it again
        return str(error) if type(error) is ValueError else f"a trial run raised {error!r}"
    finally:
        torch.clear_autocast_cache()  # its weights have no gradients
    return ""

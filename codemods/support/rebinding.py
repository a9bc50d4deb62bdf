"""Models whose forward() assigns to a parameter's `.data`, as many a spectral norm does."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

import torch
from torch.func import functional_call

from .chunks import _broadcast
from .distributed import _Distributed, parallelize
from .exchange import _exchange
from .wrapper import _can_split, _Wrapper


class _Rebinding(_Distributed, _Wrapper):  # type: ignore[misc]
    """As under DataParallel, what forward() assigns is lost. Under no_grad, that of rank 0 is kept."""

    def _replica(self) -> Any:
        if not torch.is_grad_enabled():
            return self.module
        module, views = self.module, {name: p.view_as(p) for name, p in self.module.named_parameters()}
        return lambda *inputs, **kwargs: functional_call(module, views, inputs, kwargs)

    @contextmanager
    def _splitting(self, *arguments: Any) -> Iterator[Any]:
        is_kept = _can_split() and not torch.is_grad_enabled()
        before = [(p, p.data) for p in self.module.parameters() if is_kept]
        with super()._splitting(*arguments) as run:
            yield run
        if is_kept:
            rebound = _exchange("the parameters", [p.data_ptr() != old.data_ptr() for p, old in before])
            _broadcast([p for (p, _), *on_each_rank in zip(before, *rebound) if any(on_each_rank)])


def parallelize_rebinding(*args: Any, **kwargs: Any) -> Any:
    """`parallelize`, for a model whose forward() assigns to a parameter's `.data`."""
    wrapper = parallelize(*args, **kwargs)
    if isinstance(wrapper, _Distributed):
        wrapper.__class__ = _Rebinding
    return wrapper

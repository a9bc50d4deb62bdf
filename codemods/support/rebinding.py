"""Models whose forward() assigns to a parameter's `.data`, as many a spectral norm does."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

import torch

from .chunks import _broadcast
from .distributed import _Distributed, parallelize
from .exchange import _exchange
from .wrapper import _can_split, _Wrapper


class _Rebinding(_Distributed, _Wrapper):  # type: ignore[misc]
    """As under DataParallel, what forward() assigns is lost. Under no_grad, that of rank 0 is kept."""

    @contextmanager
    def _splitting(self, *arguments: Any) -> Iterator[Any]:
        is_split, is_kept = _can_split(), not torch.is_grad_enabled()
        before = [(p, p.data) for p in self.module.parameters() if is_split]
        views = {id(p): p.view_as(p) for p, _ in before if not is_kept}
        with super()._splitting(*arguments) as run:  # which puts the parameters back
            for table in (layer._parameters for layer in self.module.modules() if views):
                if isinstance(table, dict):  # a scripted layer cannot assign to `.data`
                    table.update({name: views.get(id(p), p) for name, p in table.items()})
            yield run
        if is_split and is_kept:
            rebound = _exchange("the parameters", [p.data_ptr() != old.data_ptr() for p, old in before])
            _broadcast([p for (p, _), *on_each_rank in zip(before, *rebound) if any(on_each_rank)])


def parallelize_rebinding(*args: Any, **kwargs: Any) -> Any:
    """`parallelize`, for a model whose forward() assigns to a parameter's `.data`."""
    wrapper = parallelize(*args, **kwargs)
    if isinstance(wrapper, _Distributed):
        wrapper.__class__ = _Rebinding
    return wrapper

"""A wrapper without the `module.` prefix, for a model that only torchrun wraps."""

from __future__ import annotations

import copy
import operator
from typing import Any

from torch import nn


class _Unprefixed(nn.DataParallel):  # type: ignore[type-arg]
    """Is called as `wrapper` is. Its layers, keys and attributes are those of the model inside."""

    def __init__(self, wrapper: Any) -> None:
        nn.Module.__init__(self)
        model = wrapper.module
        members = {name: vars(model)[name] for name in ("_modules", "_parameters", "_buffers")}
        vars(self).update(members, module=model, training=model.training, _wrapper=wrapper)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._wrapper.forward(*inputs, **kwargs)

    def __getattr__(self, name: str) -> Any:
        model, wrapper = vars(self)["module"], vars(self)["_wrapper"]
        return getattr(model if hasattr(model, name) or name not in dir(wrapper) else wrapper, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_wrappers = name in ("scatter", "replicate", "parallel_apply", "gather")
        setattr(self._wrapper if is_wrappers else self.module, name, value)

    def __bool__(self) -> bool:
        return bool(self.module)

    def __len__(self) -> int:
        return len(self.module)

    def __iter__(self) -> Any:
        return iter(self.module)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def train(self, mode: bool = True) -> Any:
        self._wrapper.train(mode)
        vars(self)["training"] = mode
        return self

    def apply(self, function: Any) -> Any:
        self.module.apply(function)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._wrapper._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any) -> None:  # when it is a layer of a larger model
        self.module._load_from_state_dict(*args)

    def cuda(self, device: Any = None) -> Any:
        self._wrapper.cuda(device)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _Unprefixed(copy.deepcopy(self._wrapper, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the bare model."""
        return operator.getitem, ([self.module], 0)


def unprefixed(wrapper: Any, unless: Any) -> Any:
    """A wrapper whose keys lack `module.`, `unless` the script would have wrapped without torchrun too."""
    is_plain = isinstance(wrapper, nn.DataParallel) and not isinstance(wrapper, _Unprefixed)
    return _Unprefixed(wrapper) if is_plain and not unless else wrapper

"""Ways to replace parts of torch."""

from __future__ import annotations

import functools
from typing import Any, Callable

Function = Callable[..., Any]


def wrap(owner: object, name: str, wrapper: Function) -> None:
    """Replace `owner.name` by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def replace(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def returning(value: object) -> Function:
    """Make a stub. Each must be its own object, or importing `torch._dynamo` fails on the duplicate."""

    def stub(*args: object, **kwargs: object) -> object:
        return value

    return stub

"""A signal reaches each rank at another place, or only some ranks."""

from __future__ import annotations

import signal
from typing import Any

from .job import _in_lockstep, _Job

_handlers: dict[int, Any] = {}
_being_handled: set[int] = set()


def _handle(number: int) -> None:
    if number not in _being_handled:  # torchrun passes on a signal that the ranks have had already
        _being_handled.add(number)
        try:
            _handlers[number](number, None)
        finally:
            _being_handled.remove(number)


def on_signal(number: int, handler: Any) -> Any:
    """signal.signal. Under torchrun every rank runs the handler when the ranks next wait for each other."""
    before = _handlers.pop(number, None)
    if callable(handler) and _in_lockstep():
        _handlers[number] = handler
        replaced = signal.signal(number, lambda *_: _Job.pending.append((_handle, number)))
    else:
        replaced = signal.signal(number, handler)
    return before or replaced

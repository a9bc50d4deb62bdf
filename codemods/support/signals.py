"""Signals and errors, which all ranks must handle at the same step."""

from __future__ import annotations

import atexit
import functools
import math
import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any, ClassVar

from .job import _in_lockstep, _in_mode, _Job


class _Signals:
    PATIENCE = 10.0  # seconds to wait for the other ranks, of the 30 that torchrun grants
    ECHO = 5.0  # seconds within which a repeat is torchrun passing on what the ranks have had already
    arrived: ClassVar[dict[int, float]] = {}
    handled: ClassVar[dict[int, float]] = {}
    early: ClassVar[set[int]] = set()


def _run_handler(number: int) -> None:
    _Signals.arrived.pop(number, None)
    _Signals.handled[number] = math.inf
    try:
        if callable(handler := signal.getsignal(number)):
            handler(number, None)
    finally:
        _Signals.handled[number] = time.monotonic()


def _handle_together(number: int) -> None:
    _Job.pending = [call for call in _Job.pending if call != (_handle_together, number)]
    try:
        _Signals.early.remove(number) if number in _Signals.early else _run_handler(number)
    except BaseException as error:
        vars(error)["_is_shared"] = True
        raise


def _receive(handler: Any, number: int, frame: Any) -> None:
    """Puts a handler off until the next exchange, unless the ranks are in code that has none."""
    now, call = time.monotonic(), (_handle_together, number)
    if frame is not None and now < _Signals.handled.get(number, -math.inf) + _Signals.ECHO:
        return
    if frame is None or _Job.pid != os.getpid():
        handler(number, frame)
    elif number not in _Signals.arrived:
        _Signals.arrived[number] = now
        _Job.pending.append(call)
        threading.Thread(target=_remind, args=(number, now), daemon=True).start()
    elif (
        now >= _Signals.arrived[number] + _Signals.PATIENCE
        and call in _Job.pending
        and _Job.mode != "one rank"
    ):
        _Signals.early.add(number)
        with _in_mode("each rank"):
            _run_handler(number)


def _remind(number: int, arrived: float) -> None:
    while time.sleep(_Signals.PATIENCE) or _Signals.arrived.get(number) == arrived:  # type: ignore[func-returns-value]
        os.kill(os.getpid(), number)


def _handle_at_exit() -> None:
    if _Job.has_lost_rank:
        time.sleep(1)  # torchrun is about to send SIGTERM, since a rank has died
        with suppress(SystemExit, KeyboardInterrupt):
            list(map(_run_handler, [*_Signals.arrived]))


def on_signal(number: int, handler: Any) -> Any:
    """signal.signal. Under torchrun all ranks run the handler at one step, whichever got the signal."""
    if callable(handler) and _in_lockstep() and getattr(handler, "func", None) is not _receive:
        handler = functools.partial(_receive, handler)
        atexit.unregister(_handle_at_exit)
        atexit.register(_handle_at_exit)
    return signal.signal(number, handler)


def _terminate(number: int, _: Any) -> None:
    if not _Job.has_lost_rank:  # or torchrun is ending the job over a dead rank, and this one may still save
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def share_interrupts() -> None:
    """From here on Ctrl-C reaches all ranks at one step, and a rank's death the others as an error."""
    if _in_lockstep() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        on_signal(signal.SIGINT, signal.default_int_handler)
    if _in_lockstep() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        on_signal(signal.SIGTERM, _terminate)


def share_errors() -> None:
    """Like `share_interrupts`. The ranks can also go on together after one of them has run out of memory."""
    share_interrupts()
    _Job.shares_errors = True

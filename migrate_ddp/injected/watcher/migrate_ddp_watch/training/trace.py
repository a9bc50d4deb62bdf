"""What was asked of this run, and the file of events in which it answers."""

from __future__ import annotations

import faulthandler
import gc
import io
import json
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

from ..hooks import Function, wrap
from ..terminal import offer_terminal

REQUEST = json.loads(os.environ["MIGRATE_DDP_TRAINING"])
"""The fields of `migrate_ddp.verify.training.runs.Request`."""
RANK, PROGRAM = map(int, os.environ["MIGRATE_DDP_PROGRAM"].split())
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT


class Progress:
    steps = 0
    began = False  # whether the program is past building its data and its model
    at_work = False  # whether it has called a model


def _path(name: str, rank: int = RANK) -> str:
    return os.path.join(REQUEST["folder"], f"{name}-{rank}")


_EVENTS = os.open(_path("events"), _APPEND, 0o600)
_STACKS = os.open(_path("stacks"), _APPEND, 0o600)
_facts: set[str] = set()
_DEADLINE = os.path.getmtime(REQUEST["started"]) + REQUEST["timeout"]


def in_program() -> bool:
    """False in the loader workers and other children of the script."""
    return os.getpid() == PROGRAM


def start() -> None:
    if in_program():
        _dump_stacks_on_sigterm()
        wrap(signal, "signal", _set_handler)
        offer_terminal()
        wrap(logging.Logger, "callHandlers", _note_library_warning)
    sys.addaudithook(_note_writing)


def _note_library_warning(emit: Function, logger: logging.Logger, record: logging.LogRecord) -> None:
    """Every rank gets such a warning, and the script can do nothing about it."""
    if record.levelno == logging.WARNING and not os.path.abspath(record.pathname).startswith(
        REQUEST["project"]
    ):
        with suppress(TypeError, ValueError):  # logging reports a wrong format itself
            fact("library warning", text=record.getMessage())
    emit(logger, record)


def _dump_stacks_on_sigterm() -> None:
    """torchrun ends the other ranks in this way, once one has given up waiting."""
    faulthandler.register(signal.SIGTERM, _STACKS, chain=True)


def _set_handler(set_handler: Function, signalnum: int, handler: Any) -> Any:
    if signalnum != signal.SIGTERM or not in_program():
        return set_handler(signalnum, handler)
    faulthandler.unregister(signal.SIGTERM)
    try:
        return set_handler(signalnum, handler)
    finally:
        _dump_stacks_on_sigterm()


def write(event: str, **fields: Any) -> None:
    os.write(_EVENTS, json.dumps({"event": event, "time": time.time(), **fields}).encode() + b"\n")


def fact(event: str, **fields: Any) -> None:
    """An event that is worth writing only once."""
    if (key := repr((event, fields))) not in _facts:
        _facts.add(key)
        write(event, **fields)


def note_work() -> None:
    Progress.began = True
    if not Progress.at_work:
        Progress.at_work = True
        write("at work", printed=os.path.getsize(_path("output")))
    expect_progress()


def expect_progress() -> None:
    """Unless this is called again in time, the process writes down where it stands and ends."""
    if in_program():
        seconds = min(REQUEST["patience"], _DEADLINE - time.time() - 1)
        faulthandler.dump_traceback_later(max(seconds, 0.01), file=_STACKS, exit=True)


def stop() -> NoReturn:
    """End the program here, with its files flushed, once no other rank can be waiting for this one."""
    for item in gc.get_objects():
        if issubclass(type(item), (io.TextIOWrapper, io.BufferedWriter)):
            with suppress(OSError, ValueError):
                item.flush()
    write("stopped")
    os.close(os.open(_path("stopped"), _APPEND, 0o600))
    while not all(os.path.exists(_path("stopped", rank)) for rank in range(REQUEST["ranks"])):
        time.sleep(0.02)
    os._exit(0)


def note_written(path: Any) -> None:
    fact("write", path=os.path.abspath(os.fsdecode(path)), late=Progress.at_work)


def _note_writing(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & os.O_TRUNC and not isinstance(arguments[0], int):
        note_written(arguments[0])

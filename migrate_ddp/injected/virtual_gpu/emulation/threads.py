"""Enables both modes in every thread, since torch keeps its mode stacks per thread."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

import torch

from ..patching import Function, wrap
from . import dispatch_mode, driver, function_mode

_older_threads: set[threading.Thread] = set()
_locals = threading.local()


def install() -> None:
    wrap(threading.Thread, "_bootstrap_inner", _run_thread)
    _enter_in_running_thread()
    _older_threads.update(set(threading.enumerate()) - {threading.current_thread()})
    if _older_threads:
        # A thread that already runs must enable the modes itself. It does when it first asks for a GPU.
        for name in ("initialize", "count", "is_available"):
            wrap(driver, name, _enter_first)
    if threading.main_thread() in _older_threads:
        ctypes.pythonapi.Py_AddPendingCall(_PENDING_CALL, None)


def _enter_modes() -> None:
    torch._C._push_on_torch_function_stack(function_mode.MODE)
    torch._C._push_on_torch_dispatch_stack(dispatch_mode.MODE)
    # Lets the dispatch mode see the device of a `torch.tensor(...)` that torch itself calls.
    torch._C._set_only_lift_cpu_tensors(True)


def _leave_modes() -> None:
    """Pops the modes. Otherwise C++ frees them after the thread is joined, which can abort Python's exit."""
    torch._C._pop_torch_dispatch_stack(None)
    torch._C._pop_torch_function_stack()


def _run_thread(run: Function, thread: threading.Thread) -> None:
    _enter_modes()
    try:
        run(thread)
    finally:
        _leave_modes()


class _LeaveWithThread:
    """Pops the modes when its thread ends. A thread-local's destructor is the only hook for that."""

    def __init__(self) -> None:
        self._owner = threading.get_ident()

    def __del__(self) -> None:
        if threading.get_ident() == self._owner:
            _leave_modes()


def _enter_in_running_thread() -> None:
    _enter_modes()
    if threading.current_thread() is not threading.main_thread():
        _locals.cleanup = _LeaveWithThread()


def _enter_if_older() -> None:
    if threading.current_thread() in _older_threads:
        _older_threads.remove(threading.current_thread())
        _enter_in_running_thread()


def _enter_first(function: Function) -> Any:
    _enter_if_older()
    return function()


def _enter_from_main_thread(_: object) -> int:
    _enter_if_older()
    return 0


_PENDING_CALL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_enter_from_main_thread)

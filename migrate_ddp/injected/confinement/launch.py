"""Starts a command in namespaces or under Landlock. If that cannot be set up, the command does not run."""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
import tempfile
import threading
from multiprocessing.reduction import recvfds, sendfds
from typing import Any, NoReturn

from . import landlock, namespaces, seccomp
from .libc import call
from .policy import SHARED_MEMORY, Policy

_PR_SET_CHILD_SUBREAPER = 36
# DataLoader workers create sockets in TMPDIR, and a socket's path is limited to 107 bytes.
_LONGEST_TEMPORARY_PATH = 56
_CACHES = ("MPLCONFIGDIR", "NUMBA_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR")


def main(request: dict[str, Any], command: list[str]) -> None:
    """Runs `command`. `request` comes from `migrate_ddp.verify.protection.confined`."""
    try:
        if request["method"] == "namespaces":
            _in_namespaces(request, command)
        _under_landlock(request, command)
    except OSError as error:
        sys.exit(f"{request['method']}: {error.strerror}")


def _in_namespaces(request: dict[str, Any], command: list[str]) -> NoReturn:
    temporary = tempfile.gettempdir()
    places = [os.path.realpath(os.path.expanduser(it)) for it in (*request["places"], "~", temporary)]
    layered = namespaces.enter(request["own"], request["layer"], places, request["network"])
    landlock.restrict_signals()
    if not os.access(temporary, os.W_OK):
        os.environ["TMPDIR"] = tempfile.mkdtemp(dir=_temporary_home(request) or SHARED_MEMORY)
    if request["report"]:
        print(json.dumps(layered), flush=True)
    _exec(command)


def _under_landlock(request: dict[str, Any], command: list[str]) -> NoReturn:
    """Runs the command in a child. This process stays unconfined, and answers its seccomp filter."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # only an ancestor may read a caller's arguments
    with tempfile.TemporaryDirectory(dir=_temporary_home(request)) as temporary:
        own = [request["own"], os.path.realpath(temporary)]
        policy = Policy(own, request["network"])
        ours, theirs = socket.socketpair()
        if (child := os.fork()) == 0:
            try:
                os.environ.update({name: os.path.join(temporary, name) for name in _CACHES}, TMPDIR=temporary)
                landlock.restrict_writes([*own, SHARED_MEMORY], request["network"])
                sendfds(theirs, [seccomp.install_filter(policy.calls)])
                _exec(command)
            except OSError as error:
                print(f"landlock: {error.strerror}", file=sys.stderr, flush=True)
            finally:
                os._exit(1)
        theirs.close()
        try:
            (listener,) = recvfds(ours, 1)
            threading.Thread(target=seccomp.serve, args=(listener, policy.refusal), daemon=True).start()
            while (ended := os.wait())[0] != child:
                pass
        except EOFError:
            sys.exit(1)
        finally:
            policy.clean_up()
    status = ended[1]
    sys.exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status))


def _temporary_home(request: dict[str, Any]) -> str | None:
    own: str = request["own"]
    return own if len(os.fsencode(own)) <= _LONGEST_TEMPORARY_PATH else None


def _exec(command: list[str]) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it
    os.execv(command[0], command)

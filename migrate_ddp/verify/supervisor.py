"""`python supervisor.py COMMAND...` runs a command and leaves none of its processes behind.

It stops the command when its own stdin closes, which also happens if whoever started it is killed.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def supervise(command: list[str]) -> int:
    if sys.platform == "linux":
        # Orphans become our children. A process group would miss torchrun's ranks, which leave theirs.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    while child.poll() is None and not select.select([sys.stdin], [], [], 0.05)[0]:
        pass
    status = child.returncode
    descendants = psutil.Process().children(recursive=True)
    if status is None:  # SIGTERM first, so that a launcher such as srun can cancel its job
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGTERM)
        psutil.wait_procs(descendants, timeout=2)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    while descendants:
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        gone, _ = psutil.wait_procs(descendants, timeout=5)
        # Repeat for processes that were started meanwhile. Give up if none could be killed.
        descendants = psutil.Process().children(recursive=True) if gone else []
    return 1 if status is None else status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))

"""Runs a shell command under a time limit."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
# With these a converted script would start ranks of its own, or take itself for one of several copies.
_OF_THE_CALLER = ("DDP_VISIBLE_DEVICES", "SLURM_STEP_NUM_TASKS")


@dataclass(frozen=True)
class Exit:
    status: int | None
    """None if the time ran out."""
    seconds: float
    last_line: str


@dataclass(frozen=True)
class Script:
    """A run as one file, which a launcher can carry to another node."""

    path: Path
    launcher: str

    @property
    def started(self) -> Path:
        """Appears when the script begins, so that a wait in the scheduler's queue is not held against it."""
        return self.path.with_suffix(".started")

    def write(self, lines: Iterable[str]) -> None:
        self.path.write_bytes(os.fsencode("\n".join([f": > {shlex.quote(str(self.started))}", *lines, ""])))

    def run(
        self,
        variables: Mapping[str, str],
        log: Path,
        timeout: float,
        every_second: Callable[[], None] = lambda: None,
    ) -> Exit:
        command = f"{self.launcher} /bin/sh {shlex.quote(str(self.path))}"
        own = {name: value for name, value in variables.items() if name not in _OF_THE_CALLER}
        if self.launcher:  # or srun may spread the GPUs over two nodes, and start the script on both
            own["SLURM_NTASKS"] = "1"
        return run(command, Path(), own, log, timeout, every_second, lambda: is_listed(self.started))


def is_listed(file: Path) -> bool:
    """For a file that another node makes. NFS remembers that a name was missing until its folder is read."""
    return file.name in os.listdir(file.parent)


def run(
    command: str,
    folder: Path,
    variables: Mapping[str, str],
    log: Path,
    timeout: float,
    every_second: Callable[[], None] = lambda: None,
    has_begun: Callable[[], bool] = lambda: True,
) -> Exit:
    """On return, and if this process dies, everything that the command started has been ended."""
    # The supervisor is ours, and must not load what PYTHONPATH holds for the user's interpreter.
    script = f"export PYTHONPATH={shlex.quote(variables.get('PYTHONPATH', ''))}\n{command}"
    own_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
    start, status = time.monotonic(), None
    with (
        log.open("wb") as output,
        subprocess.Popen(
            [sys.executable, _SUPERVISOR, "/bin/sh", "-c", script],
            cwd=folder,
            env={**variables, "PYTHONPATH": own_path},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as supervisor,
    ):
        try:
            while status is None and time.monotonic() - start < timeout:
                with suppress(subprocess.TimeoutExpired):
                    status = supervisor.wait(1)
                every_second()
                if not has_begun():
                    start = time.monotonic()
        finally:
            supervisor.communicate()
    return Exit(status, time.monotonic() - start, _last_line(log))


def _last_line(log: Path) -> str:
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - 1000))
        return stream.read().decode(errors="replace").strip().rpartition("\n")[2]

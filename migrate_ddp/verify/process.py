"""Runs a shell command under a time limit."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
# If inherited, these make a converted script start its own ranks, or act as one of several SLURM tasks.
_NOT_INHERITED = ("DDP_VISIBLE_DEVICES", "SLURM_STEP_NUM_TASKS")


@dataclass(frozen=True)
class Exit:
    status: int | None
    """None if the time ran out."""
    seconds: float
    last_line: str


@dataclass(frozen=True)
class Script:
    """A run, written as a shell script so that a launcher such as `srun` can start it on another node."""

    path: Path
    launcher: str

    @property
    def started(self) -> Path:
        """A file that the script creates first. The time limit starts then, not while the job is queued."""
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
        own = {name: value for name, value in variables.items() if name not in _NOT_INHERITED}
        if self.launcher:  # or srun may spread the GPUs over two nodes, and start the script on both
            own["SLURM_NTASKS"] = "1"
        return run(command, Path(), own, log, timeout, every_second, lambda: is_listed(self.started))


def is_listed(file: Path) -> bool:
    """Like `exists`, for a file from another node. NFS caches a missing name until its folder is listed."""
    return file.name in os.listdir(file.parent)


def json_lines(data: bytes) -> list[Any]:
    """Parses one JSON value per line. A last line that a killed process left unfinished is dropped."""
    return [json.loads(line) for line in data.split(b"\n")[:-1]]


def run(
    command: str,
    folder: Path,
    variables: Mapping[str, str],
    log: Path,
    timeout: float,
    every_second: Callable[[], None] = lambda: None,
    has_begun: Callable[[], bool] = lambda: True,
) -> Exit:
    """Runs `command`, with its output in `log`. None of its processes outlives this call, or this process."""
    # The supervisor runs in our interpreter, so only the command gets the run's PYTHONPATH.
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

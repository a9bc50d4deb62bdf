"""Runs a command in a fresh copy of a commit, on real or virtual GPUs."""

import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from migrate_ddp import virtual_gpu
from migrate_ddp.interpreter import Interpreter
from migrate_ddp.progress import Progress
from migrate_ddp.report.model import Machine
from migrate_ddp.repository import LINK_MODE, SUBMODULE_MODE, Repository
from migrate_ddp.settings import Settings
from migrate_ddp.verify import machine, process, untracked

_STARTUP_FOLDER = Path(__file__).with_name("startup")
# These describe whatever started this tool, and would mislead the project's pytest.
_NOT_INHERITED = ("PYTEST_CURRENT_TEST", "PYTEST_XDIST_")


@dataclass(frozen=True)
class Run:
    exit: process.Exit
    devices: frozenset[int]
    executed: frozenset[str]
    """Which of the watched files ran."""
    executed_on_ranks: frozenset[str]
    """Which of them ran as one of several ranks."""
    shadowed: Mapping[str, str]
    """Watched files of which a copy from somewhere else ran, and where that copy is."""


class Sandbox:
    """Every run gets a new copy at the same path, so runs share no files and agree on test names."""

    def __init__(
        self,
        repository: Repository,
        settings: Settings,
        python: Interpreter,
        progress: Progress,
        scratch: Path,
    ) -> None:
        self.repository = repository
        self.settings = settings
        self.interpreter = python
        self.progress = progress
        self.scratch = scratch
        self.left_out: set[str] = set()
        self.logs = scratch / "logs"
        self.logs.mkdir()
        self._top = scratch / "copy" / repository.top.name
        self._project = self._top / repository.prefix
        self._records = scratch / "records"

    @cached_property
    def equipment(self) -> machine.Equipment:
        return machine.probe(self.interpreter, self.scratch)

    @cached_property
    def machine(self) -> Machine:
        gpus, python = self.settings.gpus, str(self.interpreter.executable)
        real = self.equipment.real_gpus >= gpus and virtual_gpu.COUNT_VARIABLE not in os.environ
        return Machine(python, self.equipment.torch, gpus, "real" if real else "virtual")

    def run(
        self,
        commit: str,
        command: str,
        log_name: str,
        watched: Collection[str],
        variables: Mapping[str, str],
        every_second: Callable[[], None],
    ) -> Run:
        self._check_out(commit)
        self._records = Path(tempfile.mkdtemp(dir=self.scratch))
        environment = {**self._environment(watched), **variables}
        log = self.logs / log_name
        exit = process.run(command, self._project, environment, log, self.settings.timeout, every_second)
        executions = [json.loads(line) for line in self._record("executed")]
        files = {str(self._project / path): path for path in watched}
        return Run(
            exit,
            frozenset(int(index) for index in self._record("devices")),
            frozenset(files[file] for file, _ in executions if file in files),
            frozenset(files[file] for file, ranks in executions if file in files and ranks > 1),
            self._shadowed(watched, {file for file, _ in executions}),
        )

    def _record(self, name: str) -> list[str]:
        file = self._records / name
        return file.read_text().splitlines() if file.exists() else []

    def _shadowed(self, watched: Collection[str], executed: Collection[str]) -> dict[str, str]:
        elsewhere = [file for file in executed if not Path(file).is_relative_to(self._top)]
        shadowed = {}
        for path in watched:
            file = self._project / path
            packages = [folder for folder in file.parents if (folder / "__init__.py").exists()]
            if packages and str(file) not in executed:
                tail = f"/{file.relative_to(packages[-1].parent)}"
                for other in elsewhere:
                    if other.endswith(tail) and not Path(other.removesuffix(tail), "__init__.py").exists():
                        shadowed[path] = other
        return shadowed

    def _check_out(self, commit: str) -> None:
        if self._top.exists():
            # Moved first: whatever a test made undeletable must not be in the next run's way.
            used = tempfile.mkdtemp(dir=self.scratch)
            shutil.rmtree(self._top.parent.replace(used), ignore_errors=True)
        top = self.repository.top
        self.repository.export(commit, self._top)
        for name in self._linked:
            if not os.path.lexists(link := self._top / name):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(top / name)
        extras = {name.rstrip("/") for name in self.repository.listing("ls-files", "--others", "--directory")}
        for name, entry in self.repository.tree(commit).items():
            if entry.mode == LINK_MODE and not Path(os.path.realpath(self._top / name)).is_relative_to(
                self._top
            ):
                (self._top / name).unlink()
                extras.add(name)
            elif entry.mode == SUBMODULE_MODE:
                extras.add(name)
        extras -= set(self._linked)
        chosen = untracked.within_limit(top, extras, self.settings.copy_limit_mb * 1_000_000)
        self.left_out |= extras - {name for name in chosen if untracked.copy(top, name, self._top)}

    @cached_property
    def _linked(self) -> list[str]:
        paths = (Path(os.path.normpath(self.settings.folder / name)) for name in self.settings.link)
        top = self.repository.top
        return [path.relative_to(top).as_posix() for path in paths if top in path.parents and path.exists()]

    def _environment(self, watched: Collection[str]) -> dict[str, str]:
        variables = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        real = self.machine.kind == "real"
        # The project comes before any installed copy of it.
        roots = [_STARTUP_FOLDER, self._project, self._project / "src"]
        inherited = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
        if not roots[-1].is_dir() or (roots[-1] / "__init__.py").exists():
            roots.pop()
        programs = [self._shims, self.interpreter.executable.parent, variables.get("PATH", os.defpath)]
        variables["PYTHONPATH"] = os.pathsep.join(map(str, [*roots, *inherited]))
        variables["PATH"] = os.pathsep.join(map(str, programs))
        variables["PWD"] = str(self._project)
        variables["MIGRATE_DDP_SANDBOX"] = json.dumps(
            {
                "checkout": str(self.repository.top),
                "copy": str(self._top),
                "scratch": str(self.scratch.parent),
                "linked": [os.path.realpath(self.repository.top / name) for name in self._linked],
                "watched": sorted({os.path.basename(path) for path in watched}),
                "records": str(self._records),
                "real_gpus": real,
            }
        )
        for name, value in {"MPLBACKEND": "Agg", "WANDB_MODE": "offline"}.items():
            variables.setdefault(name, value)
        gpus = self.settings.gpus
        if real:
            visible = variables.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
            return {**variables, "CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[:gpus])}
        variables[virtual_gpu.USAGE_VARIABLE] = str(self._records / "devices")
        return virtual_gpu.environment(gpus, variables)

    @cached_property
    def _shims(self) -> Path:
        """Makes `python`, `pytest` and `torchrun` in a command mean the chosen interpreter's."""
        folder = self.scratch / "bin"
        folder.mkdir()
        programs = {
            "python": "",
            "python3": "",
            "pytest": "-m pytest",
            "torchrun": "-m torch.distributed.run",
        }
        for name, arguments in programs.items():
            script = f'#!/bin/sh\nexec {shlex.quote(str(self.interpreter.executable))} {arguments} "$@"\n'
            (folder / name).write_bytes(os.fsencode(script))
            (folder / name).chmod(0o755)
        return folder

"""Runs a command in a fresh copy of a commit, on real or virtual GPUs, confined by the kernel."""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from migrate_ddp import injected
from migrate_ddp.git.repository import Repository
from migrate_ddp.injected import virtual_gpu
from migrate_ddp.progress import Progress
from migrate_ddp.project import scratch as folders
from migrate_ddp.project.interpreter import Interpreter
from migrate_ddp.project.settings import Settings
from migrate_ddp.results import Machine
from migrate_ddp.verify import machine, process, protection
from migrate_ddp.verify.copies import Copy
from migrate_ddp.verify.patches import Patch

_STARTUP_PATH = os.pathsep.join(
    [virtual_gpu.STARTUP_FOLDER, str(Path(injected.__file__).with_name("watcher"))]
)
_OLDEST_TORCH = "2.0"
# These describe whatever started this tool, and would mislead the project's pytest or torchrun.
_NOT_INHERITED = ("PYTEST_CURRENT_TEST", "PYTEST_XDIST_", "PET_", "TORCHELASTIC_")
# With a fixed date, both sides write the same bytes for the same plot.
_DEFAULTS = {"MPLBACKEND": "Agg", "SOURCE_DATE_EPOCH": "1700000000"}
_OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "offline",
    "MLFLOW_TRACKING_URI": "mlruns",
}
# Without a network, ranks connect over the loopback interface, and models come from the cache.
_WITHOUT_NETWORK = {
    "PET_LOCAL_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
}
_ABSOLUTE_PATH = re.compile(r"""(?<![\w.])~?/[^\s"':,;]+""")


@dataclass(frozen=True)
class Run:
    exit: process.Exit
    devices: frozenset[str]
    executed: frozenset[str]
    """Which of the watched files ran."""
    executed_on_ranks: frozenset[str]
    """Which of them torchrun started as one of several ranks."""
    shadowed: Mapping[str, str]
    """Watched files of which a copy from somewhere else ran, and where that copy is."""

    def joined(self, other: "Run") -> "Run":
        return Run(
            self.exit if other.exit.status is not None else other.exit,
            self.devices | other.devices,
            self.executed | other.executed,
            self.executed_on_ranks | other.executed_on_ranks,
            {**self.shadowed, **other.shadowed},
        )


class Sandbox:
    """Every run gets a new copy, so runs share no files."""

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
        self.copy = Copy(repository, settings, scratch)
        self.variables: dict[str, str] = {}
        """Set for every run."""
        self.written: dict[str, Path] = {}
        """For each commit, a folder with the files of its latest run that saved a checkpoint."""
        self._earlier_files: Path | None = None
        self._patch = Patch(repository, settings.patch_file) if settings.patch_file else None
        self.logs = scratch / "logs"
        self.logs.mkdir()
        self._script = process.Script(scratch / "run.sh", settings.launcher)
        self._records = scratch / "records"
        self._needs_roots = False
        """Whether a run has imported something only because the project's folders were put on its path."""

    @property
    def started(self) -> Path:
        """A file that was made when the latest run began."""
        return self._script.started

    @cached_property
    def equipment(self) -> machine.Equipment:
        launcher = self.settings.launcher
        with self.progress(f"Looking at the machine behind {launcher}") if launcher else nullcontext():
            return machine.probe(self.interpreter, self.scratch, launcher, self.repository.top)

    @cached_property
    def machine(self) -> Machine:
        gpus, python = self.settings.gpus, str(self.interpreter.executable)
        real = self.equipment.real_gpus >= gpus and virtual_gpu.COUNT_VARIABLE not in os.environ
        method = self.equipment.protection
        network = self.settings.network or not method
        patch = str(self.settings.patch_file or "")
        return Machine(
            python, self.equipment.torch, gpus, "real" if real else "virtual", method, network, patch
        )

    def patched(self, commit: str) -> str:
        """The commit that really runs in place of this one."""
        return self._patch.applied_to(commit) if self._patch else commit

    @contextmanager
    def continuing(self, files: Path) -> Iterator[None]:
        """Within this block, each run starts with `files`, one of the folders in `written`."""
        self._earlier_files = files
        try:
            yield
        finally:
            self._earlier_files = None

    def obstacle(self, needs_pytest: bool = False, least_gpus: int = 2) -> str:
        """Why nothing can be run. Empty if the runs can go ahead."""
        if self.settings.gpus < least_gpus:
            return f"This needs --gpus {least_gpus} or more."
        if self.equipment.error:
            return self.equipment.error
        python, torch = self.interpreter.executable, self.equipment.torch
        needs = {"torch": torch, "pytest": self.equipment.has_pytest or not needs_pytest}
        if lacking := " and ".join(name for name, present in needs.items() if not present):
            return f"{python} lacks {lacking}. Name the project's interpreter with --python."
        if virtual_gpu.is_older(torch, _OLDEST_TORCH):
            return f"{python} has torch {torch}, and ddp_support.py needs {_OLDEST_TORCH} or later."
        if self.machine.kind == "virtual" and virtual_gpu.is_older(torch, virtual_gpu.OLDEST_TORCH):
            return (
                f"{python} has torch {torch}, and virtual GPUs need {virtual_gpu.OLDEST_TORCH} or later. "
                "Name a newer environment with --python, or verify on real GPUs."
            )
        if not (self.equipment.protection or self.settings.allow_unprotected):
            return (
                "The project's code was not run, because nothing here can keep it from changing your files "
                f"({self.equipment.why_unprotected}). To run it regardless, give --allow-unprotected."
            )
        return ""

    @property
    def torchrun(self) -> list[str]:
        """The start of a command that puts one rank on each GPU of this node."""
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        # Without the `--`, torchrun refuses a script's option that abbreviates two of its own.
        return ["torchrun", f"--nproc-per-node={self.settings.gpus}", *rendezvous, "--"]

    def on_each_gpu(self, *words: str) -> list[str]:
        """A command that runs these words, which need not start Python, as the ranks of a job."""
        return [*self.torchrun[:-1], "--no-python", "--", *words]

    def run(
        self,
        commit: str,
        command: str,
        log_name: str,
        watched: Collection[str],
        variables: Mapping[str, str],
        every_second: Callable[[], None] = lambda: None,
        with_roots: bool = True,
    ) -> Run:
        """`with_roots` puts the project's folder on sys.path, before any installed copy of it."""
        assert self.equipment.protection or self.settings.allow_unprotected
        self.copy.renew(self.patched(commit), self.equipment)
        if self._earlier_files:
            self.copy.restore(self._earlier_files)
        self._records = Path(tempfile.mkdtemp(dir=self.scratch))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        wanted = {**self._environment(inherited, watched, with_roots), **self.variables, **variables}
        wanted["MIGRATE_DDP_COMMIT"] = commit
        self.started.unlink(missing_ok=True)
        self._script.write(self._lines(command, {n: v for n, v in wanted.items() if inherited.get(n) != v}))
        exit = self._script.run(inherited, self.logs / log_name, self.settings.timeout, every_second)
        self._needs_roots |= bool(self._record("needs-roots"))
        if self._record("checkpoints") and not self._earlier_files:
            self._keep_written(commit)
        executions = [json.loads(line) for line in self._record("executed")]
        files = {str(self.copy.project / path): path for path in watched}
        return Run(
            exit,
            frozenset(self._record("devices")),
            frozenset(files[file] for file, _ in executions if file in files),
            frozenset(files[file] for file, ranks in executions if file in files and ranks > 1),
            self._shadowed(watched, {file for file, _ in executions}),
        )

    def _keep_written(self, commit: str) -> None:
        if commit in self.written:
            folders.remove(self.written[commit])
        self.written[commit] = self.copy.keep_written_since(self.started.stat().st_ctime_ns)

    def _lines(self, command: str, variables: Mapping[str, str]) -> list[str]:
        """The lines of a run's shell script. It sets only our variables, and keeps a scheduler's."""
        gpus = self.settings.gpus
        listed = f'"${{CUDA_VISIBLE_DEVICES:-{",".join(map(str, range(gpus)))}}}"'
        words = ["/bin/sh", "-c", command]
        if method := self.equipment.protection:
            named = map(Path, _ABSOLUTE_PATH.findall(f"{self.settings.run} {self.settings.test}"))
            places = {self.repository.top, *map(Path, self.copy.linked)}
            places.update(folder for path in named for folder in (path, *path.parents))
            python, network = self.interpreter.executable, self.settings.network
            words = [*protection.confined(python, method, self.scratch, places, network), *words]
        return [
            f"cd {shlex.quote(str(self.copy.project))} || exit",
            f"export CUDA_VISIBLE_DEVICES=$(echo {listed} | cut -d, -f1-{gpus})"
            if self.machine.kind == "real"
            else "unset CUDA_VISIBLE_DEVICES",
            *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
            f"exec {shlex.join(words)}",
        ]

    def _record(self, name: str) -> list[str]:
        file = self._records / name
        return file.read_text().splitlines() if file.exists() else []

    def _shadowed(self, watched: Collection[str], executed: Collection[str]) -> dict[str, str]:
        elsewhere = [file for file in executed if not Path(file).is_relative_to(self.copy.top)]
        shadowed = {}
        for path in watched:
            file = self.copy.project / path
            packages = [folder for folder in file.parents if (folder / "__init__.py").exists()]
            if packages and str(file) not in executed:
                tail = f"/{file.relative_to(packages[-1].parent)}"
                for other in elsewhere:
                    if other.endswith(tail) and not Path(other.removesuffix(tail), "__init__.py").exists():
                        shadowed[path] = other
        return shadowed

    def _environment(
        self, inherited: Mapping[str, str], watched: Collection[str], with_roots: bool
    ) -> dict[str, str]:
        variables = {
            **_DEFAULTS,
            **inherited,
            **_OFFLINE,
            **({} if self.machine.network else _WITHOUT_NETWORK),
        }
        real, project = self.machine.kind == "real", self.copy.project
        roots = [project, project / "src"]
        python_path = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
        if not roots[-1].is_dir() or (roots[-1] / "__init__.py").exists():
            roots.pop()
        roots *= with_roots
        programs = [self._shims, self.interpreter.executable.parent, variables.get("PATH", os.defpath)]
        variables["PYTHONPATH"] = os.pathsep.join(map(str, [_STARTUP_PATH, *roots, *python_path]))
        variables["PATH"] = os.pathsep.join(map(str, programs))
        variables["MIGRATE_DDP_SANDBOX"] = json.dumps(
            {
                "checkout": str(self.repository.top),
                "copy": str(self.copy.top),
                "scratch": str(self.scratch.parent),
                "watched": sorted({os.path.basename(path) for path in watched}),
                "records": str(self._records),
                "real_gpus": real,
                "roots": list(map(str, roots)),
                "needs_roots": self._needs_roots,
            }
        )
        if real:
            return variables
        variables[virtual_gpu.USAGE_VARIABLE] = str(self._records / "devices")
        return virtual_gpu.environment(self.settings.gpus, variables)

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
        # A command such as `PYTHONPATH=. train.py` must still load the watcher.
        start = f'#!/bin/sh\nexport PYTHONPATH={shlex.quote(_STARTUP_PATH)}"${{PYTHONPATH:+:$PYTHONPATH}}"\n'
        for name, arguments in programs.items():
            script = f'{start}exec {shlex.quote(str(self.interpreter.executable))} {arguments} "$@"\n'
            (folder / name).write_bytes(os.fsencode(script))
            (folder / name).chmod(0o755)
        return folder

"""Starts one watched training run."""

import itertools
import json
import os
import shlex
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from codemods.analysis.inference.project import SUPPORT_FILE
from migrate_ddp.verify.sandbox import Sandbox
from migrate_ddp.verify.training import binaries
from migrate_ddp.verify.training.budget import Budget
from migrate_ddp.verify.training.command import Command
from migrate_ddp.verify.training.traces import Rank, Trace

# Takes the place of `python`. The hash seed differs between ranks, as it does in a real job.
_PROGRAM = """\
export MIGRATE_DDP_PROGRAM="{rank} $$" PYTHONHASHSEED="${{PYTHONHASHSEED:-{rank}}}"
exec python -u "$@" {more} >> {folder}/output-{rank} 2>&1
"""
_STEP_EVENT = b'{"event": "step"'
_MOST_TEXT_BYTES = 5_000_000


@dataclass(frozen=True)
class Request:
    """What the watcher changes in a run. By default it only seeds the generators at the start."""

    ranks: int = 1
    patience: float = float("inf")
    """Seconds without progress after which it counts as hung."""
    one_device: bool = False
    nudge: int = 0
    """By how many units in the last place the weights are moved, to find the noise."""
    pinned: bool = False
    """Draws in a replica or a dataset depend only on the step and the chunk, or on the sample."""
    sharded: bool = False
    """Pinned, and each rank of the branch holds just its part of a batch."""
    batch_sizes: tuple[int, ...] = ()
    without_dropout: bool = False
    same_draws: bool = False
    """In a model, every sample gets the same random numbers."""
    batch_norm_chunks: tuple[list[int], ...] = ()


@dataclass(frozen=True)
class Runner:
    sandbox: Sandbox
    command: Command
    watched: Sequence[str]
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    """Numbers the logs in the order of the runs."""
    done: dict[tuple[str, str], Trace] = field(default_factory=dict)
    limits: dict[str, int] = field(default_factory=dict)
    """To how many batches, epochs and so on every run is shortened."""
    is_settled: bool = False
    """Whether the limits are final."""
    budget: Budget | None = None
    """Only a command that was found, and not given, has one."""
    step_budget: float = 0
    """If given, a run makes no more steps once they have taken this many CPU seconds."""
    steps: int | None = None
    """Fewer than `--steps`, if the original ran out of its step budget."""

    def run(self, commit: str, name: str, title: str, request: Request, like: Trace | None = None) -> Trace:
        """A DistributedSampler shuffles as the run `like` did."""
        key = self.sandbox.repository.git("rev-parse", f"{commit}^{{tree}}"), repr((request, self.limits))
        if like or key not in self.done:
            self.done[key] = self._run(commit, name, title, request, like)
        return self.done[key]

    def _run(self, commit: str, name: str, title: str, request: Request, like: Trace | None) -> Trace:
        sandbox = self.sandbox
        name = f"training-{next(self.numbers)}-{name}"
        folder = Path(tempfile.mkdtemp(dir=sandbox.scratch))
        (folder / "orders").write_text(json.dumps(like.orders if like else []))
        rank = "$RANK" if request.ranks > 1 else "0"
        more = sandbox.settings.own_path if request.ranks > 1 else None  # each rank expands its $LOCAL_RANK
        (folder / "program").write_bytes(
            os.fsencode(_PROGRAM.format(rank=rank, more=more or "", folder=shlex.quote(str(folder))))
        )
        program = "/bin/sh", str(folder / "program")
        start = shlex.join(sandbox.on_each_gpu(*program) if request.ranks > 1 else program)
        variables = self._variables(folder, request)
        last_tick = time.monotonic()
        with sandbox.progress(title) as update:

            def tick() -> None:
                nonlocal last_tick
                waited, last_tick = time.monotonic() - last_tick, time.monotonic()
                if self.budget and sandbox.started.exists():  # a scheduler's queue does not count
                    self.budget.spend(waited)
                if (events := folder / "events-0").exists():
                    update(f"step {events.read_bytes().count(_STEP_EVENT)}")

            command = self.command.started_by(start)
            try:
                run = sandbox.run(commit, command, f"{name}.log", self.watched, variables, tick)
            finally:
                ranks = tuple(Rank.read(folder, index) for index in range(request.ranks))
                self._keep_output(name, ranks)
        private = "/" if sandbox.equipment.protection else str(sandbox.scratch)
        return Trace(ranks, run, str(sandbox.copy.project), private, self._written(commit))

    def _keep_output(self, name: str, ranks: Sequence[Rank]) -> None:
        for index, process in enumerate(ranks):
            with (self.sandbox.logs / f"{name}{f'-rank-{index}' * (len(ranks) > 1)}.log").open("ab") as log:
                log.write(process.output + process.stacks.encode())

    def _variables(self, folder: Path, request: Request) -> dict[str, str]:
        sandbox, settings = self.sandbox, self.sandbox.settings
        details = {
            "folder": str(folder),
            "orders": str(folder / "orders"),
            "project": str(sandbox.copy.top),
            "started": str(sandbox.started),
            "timeout": settings.timeout,
            "steps": self.steps or settings.steps,
            "step_budget": self.step_budget,
            "network": settings.network,
            "gpus": settings.gpus,
            "limits": self.limits,
            "keep_hash_seed": "PYTHONHASHSEED" in os.environ or "PYTHONHASHSEED=" in self.command.setup,
        }
        threads = max(1, min(4, (os.cpu_count() or 1) // settings.gpus))
        is_virtual = sandbox.machine.kind == "virtual"
        return {
            "MIGRATE_DDP_TRAINING": json.dumps(details | asdict(request)),
            "DDP_SUPPORT_DEBUG": "1",
            "TORCHDYNAMO_DISABLE": "1",
            # The same on both sides, or sums would be taken in another order.
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
            # Virtual GPUs have no caching allocator. Without huge pages, page faults can double a run's time.
            "THP_MEM_ALLOC_ENABLE": os.environ.get("THP_MEM_ALLOC_ENABLE", str(int(is_virtual))),
        }

    def _written(self, commit: str) -> dict[str, str | binaries.Binary]:
        began = self.sandbox.started.stat().st_ctime_ns if self.sandbox.started.exists() else float("inf")
        files = {name: _content_of(path) for name, path in self.sandbox.copy.written_since(began)}
        # Many scripts back up their code with each run. That shows the migration, and is no result.
        if scripts := [name for name in files if name.endswith(".py")]:
            sources = self.sandbox.repository.sources(self.sandbox.patched(commit)).files.values()
            code = [content.decode(errors="replace") for content in sources]
            files |= {name: "the project's own code" for name in scripts if files[name] in code}
        return {name: content for name, content in files.items() if Path(name).name != SUPPORT_FILE}


def _content_of(path: Path) -> str | binaries.Binary:
    with path.open("rb") as file:
        content = file.read(_MOST_TEXT_BYTES + 1)
    is_binary = len(content) > _MOST_TEXT_BYTES or b"\0" in content or content.startswith((b"\x80", b"\x93"))
    return binaries.read(path) if is_binary else content.decode(errors="replace")

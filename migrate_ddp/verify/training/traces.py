"""What a watched training run left behind."""

import os
import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from migrate_ddp.verify.process import json_lines
from migrate_ddp.verify.sandbox import Run
from migrate_ddp.verify.training.binaries import Binary
from migrate_ddp.verify.training.texts import TERMINAL_CODE

Event = dict[str, Any]
"""A line that `migrate_ddp_watch.training` wrote."""

_ERROR = re.compile(
    r"^(?:(?!BaseException: stopped)[\w.]*(?:Error|Exception|Interrupt)\b|ddp_support: ).*"
    r"(?:\n  rank \d.*|\n\t.{0,120})*",  # the support file's ranks, and the keys of load_state_dict
    re.MULTILINE,
)
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_FRAME = re.compile(r'File "([^"]+)", line (\d+),?(?: in (\S+))?')
CAUSED_BY_ANOTHER_RANK = re.compile(
    "another rank failed|Connection (closed|reset)|Broken pipe|killed by signal"
)


@dataclass
class Rank:
    """The record of one process. A program that torchrun did not start has just one."""

    events: list[Event]
    output: bytes
    stacks: str
    steps: list[Event] = field(default_factory=list)
    calls: list[list[Event]] = field(default_factory=lambda: [[]])
    """The calls of a model before each step, and lastly those after the last."""

    @classmethod
    def read(cls, folder: Path, index: int) -> "Rank":
        files = [folder / f"{name}-{index}" for name in ("events", "output", "stacks")]
        events, output, stacks = (file.read_bytes() if file.exists() else b"" for file in files)
        rank = cls(list(json_lines(events)), output, stacks.decode(errors="replace"))
        for event in rank.events:
            if event["event"] == "call":
                rank.calls[-1].append(event)
            elif event["event"] == "step":
                rank.steps.append(event)
                rank.calls.append([])
        return rank

    def all(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["event"] == kind]

    @property
    def printed(self) -> tuple[str, str]:
        """The output before the first call of a model, and the output from then on."""
        cut = next((event["printed"] for event in self.all("at work")), len(self.output))
        return self.output[:cut].decode(errors="replace"), self.output[cut:].decode(errors="replace")


@dataclass(frozen=True)
class Trace:
    ranks: tuple[Rank, ...]
    run: Run
    project: str
    """Where the project's copy was."""
    root: str
    """Writes below this folder were private to the run."""
    files: dict[str, str | Binary]
    """What the run wrote into its copy."""

    @property
    def first(self) -> Rank:
        return self.ranks[0]

    def all(self, kind: str) -> list[Event]:
        return [event for rank in self.ranks for event in rank.all(kind)]

    @property
    def orders(self) -> list[list[int]]:
        """The indices of the samples, for each time that a sampler shuffled them."""
        return [event["indices"] for event in self.all("order")]

    @property
    def draws_in_model(self) -> bool:
        return any(event["place"] == "model" for event in self.all("draws"))

    @property
    def is_for_one_gpu(self) -> bool:
        """Whether this is a `--single-gpu` conversion, which must match one GPU and not DataParallel."""
        return bool(self.all("for one gpu"))

    @property
    def stalled(self) -> bool:
        return self.run.exit.status is None or any("Timeout (" in rank.stacks for rank in self.ranks)

    @property
    def shortened(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(event["what"] for event in self.all("shortened")))

    @property
    def finished(self) -> bool:
        return self.run.exit.status == 0

    @property
    def seconds(self) -> float:
        return self.run.exit.seconds

    @property
    def patience(self) -> float:
        """For how many seconds a rank that repeats this run may make no progress before it counts as hung."""
        return 30 + 3 * self.seconds

    @property
    def step_seconds(self) -> float | None:
        """The first steps warm up, and count only if there are no others."""
        times = [later["clock"] - earlier["clock"] for earlier, later in pairwise(self.first.steps)]
        return median(times[3:] or times) if times else None

    def relative(self, path: str) -> str:
        return os.path.relpath(path, self.project)

    @property
    def error(self) -> str:
        """Why the run failed, as the error and line of the rank that failed first."""
        reports = []
        for index, rank in enumerate(self.ranks):
            text = _RANK_PREFIX.sub("", rank.output[-50_000:].decode(errors="replace"))
            if errors := list(_ERROR.finditer(text)):
                places = self._places(text[: errors[-1].start()].rpartition("Traceback (most")[2])
                where = [*places[-1:], *([f"rank {index}"] if len(self.ranks) > 1 else [])]
                message = " ".join(
                    TERMINAL_CODE.sub("", errors[-1][0]).replace(f"{self.project}/", "").split()
                )[:400]
                reports.append(message + (f" ({', '.join(where)})" if where else ""))
        last_line = self.first.output.decode(errors="replace").strip().rpartition("\n")[2][-300:]
        ending = f"exit code {self.run.exit.status}: {last_line or self.run.exit.last_line}"
        error = min(reports, key=lambda report: bool(CAUSED_BY_ANOTHER_RANK.search(report)), default=ending)
        return "; ".join([error, *(event["cause"] for event in self.all("device mismatch")[:1])])

    @property
    def early_exit(self) -> str:
        """Names a rank that came to the end of the script while another still needed it."""
        for index, rank in enumerate(self.ranks):
            has_error = _ERROR.search(_RANK_PREFIX.sub("", rank.output[-50_000:].decode(errors="replace")))
            if rank.all("end") and not (has_error or rank.stacks) and len(self.ranks) > 1:
                return (
                    f"Rank {index} left early, after step {len(rank.steps)}, while another went on. "
                    "It decided alone to stop, or had fewer batches."
                )
        return ""

    @property
    def positions(self) -> str:
        """Where each rank stood when the run was ended."""
        return "; ".join(f"rank {index} {self._position(rank)}" for index, rank in enumerate(self.ranks))

    def _position(self, rank: Rank) -> str:
        if rank.all("stopped") or (rank.all("end") and not rank.stacks):
            return f"had finished after step {len(rank.steps)}"
        main_thread = re.split(r"(?:Current t|T)hread 0x", rank.stacks)[-1]  # it is listed last
        place = next(iter(self._places(main_thread)), "outside the project's code")
        frames = _FRAME.findall(main_thread)
        inside = f", inside {frames[0][2]}()" if frames and frames[0][2] != "<module>" else ""
        return f"stood at {place}{inside} in step {len(rank.steps) + 1}"

    def _places(self, text: str) -> list[str]:
        frames = ((os.path.join(self.project, file), line) for file, line, _ in _FRAME.findall(text))
        return [
            f"{self.relative(file)}:{line}"
            for file, line in frames
            if file.startswith(self.project) and file.endswith(".py") and not file.endswith("ddp_support.py")
        ]

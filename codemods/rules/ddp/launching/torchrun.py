"""The torchrun command that takes the place of `python`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from codemods.editing.edits import Splice
from codemods.rules.ddp.launching.commands import Launch

_TORCHRUN_OPTIONS = """nnodes nproc-per-node rdzv-backend rdzv-endpoint rdzv-id rdzv-conf standalone
    max-restarts monitor-interval start-method role module no-python run-path log-dir logs-specs redirects
    tee local-ranks-filter node-rank master-addr master-port local-addr numa-binding event-log-handler
    signals-to-handle duplicate-stdout-filters duplicate-stderr-filters virtual-local-rank shutdown-timeout
    log-line-prefix-template print-completion""".split()  # noqa: SIM905
# Jobs that share a node need different ports. These lie below the ones that Linux hands out.
_PORT = "$((20000 + SLURM_JOB_ID % 10000))"
_RENDEZVOUS = f"--rdzv-backend=c10d --rdzv-id=$SLURM_JOB_ID --rdzv-endpoint=$(hostname):{_PORT}"
_HANDLED_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")


def confuses_torchrun(words: Iterable[str]) -> bool:
    """Whether a script's option abbreviates one of torchrun's, which torchrun may then reject.

    `--` in front of the script prevents that.
    """
    names = (word[2:].partition("=")[0].replace("_", "-") for word in words if word.startswith("--"))
    return any(known.startswith(name) for name in names for known in _TORCHRUN_OPTIONS)


def signal_variables(signals: Iterable[str]) -> dict[str, str]:
    """The variables that make torchrun pass these signals on, and not kill a handler after 30 s.

    An older torchrun ignores the variables, where it would refuse the options.
    """
    others = sorted({*signals} - {*_HANDLED_SIGNALS})
    handled = {"PET_SIGNALS_TO_HANDLE": ",".join([*_HANDLED_SIGNALS, *others])} if others else {}
    return handled | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1000000"}


@dataclass(frozen=True)
class Torchrun:
    ranks: str
    """The number of ranks on each node."""
    on_several_nodes: bool
    variables: dict[str, str]
    srun: str
    srun_at: int | None
    """Where `srun` is added, if anywhere."""

    def edits(self, launch: Launch, is_printed: bool = False) -> Iterator[Splice]:
        match, source = launch.match, launch.source
        start = match.end() if match["uv"] else match.start()
        gap = " " if is_printed else _line_break(launch)
        lead = " " * bool(match["uv"])
        if self.srun_at == start:
            lead = self.srun
        elif self.srun_at is not None and not is_printed:
            yield Splice(source, self.srun_at, self.srun_at, self.srun)
        if self.variables:
            lead += "env " * bool(lead or launch.lead.strip())
            lead += gap.join(f"{name}={value}" for name, value in self.variables.items())
            lead += " " if self.variables.keys() == {"CUDA_VISIBLE_DEVICES"} else gap
        if launch.is_torchrun and not self.on_several_nodes:
            yield Splice(source, start, start, lead)
            return
        is_one_line = not re.match(r"[ \t]*\\", source.text[match.end() :])
        is_plain = match["python"] in (None, "python", "python3")
        program = "torchrun" if is_plain else f"{match['python']} -m torch.distributed.run"
        options = f"--standalone --nproc-per-node={self.ranks}"
        if self.on_several_nodes:
            options = f"--nnodes=$SLURM_JOB_NUM_NODES --nproc-per-node={self.ranks}{gap}{_RENDEZVOUS}"
            options += gap.removesuffix(" ") * is_one_line
        yield Splice(source, start, match.end(), f"{lead}{program} {options}")
        if confuses_torchrun(launch.arguments) or any(re.match(r"\$\{?[@*]", it) for it in launch.arguments):
            name = match.start("module" if match["module"] else "script")
            yield Splice(source, name, name, "-- ")


def _line_break(launch: Launch) -> str:
    line = launch.source.line(launch.source.position(launch.start - len(launch.lead))[0])
    indent = line[: len(line) - len(line.lstrip(" \t"))]
    newline = "\r\n" if "\r\n" in launch.source.text else "\n"
    return f" \\{newline}{indent}    "

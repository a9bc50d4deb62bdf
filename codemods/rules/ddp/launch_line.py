"""Starts converted scripts with torchrun in shell scripts."""

import re
import shlex
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.editing.edits import fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.ddp.edits.wrap_conditions import left_to_the_arguments
from codemods.rules.ddp.frameworks.own_path import selects_own_path
from codemods.rules.ddp.launching.commands import Launch, given_options, launches
from codemods.rules.ddp.launching.obstacles import obstacle
from codemods.rules.ddp.launching.requested_gpus import Gpus
from codemods.rules.ddp.launching.slurm import Job
from codemods.rules.ddp.launching.started_script import Script, user_signals
from codemods.rules.ddp.launching.torchrun import Torchrun, signal_variables
from codemods.rules.ddp.scripts.entry_points import entry_points

_EXPORTED = re.compile(r"^[ \t]*export\s(.*)", re.MULTILINE)
_OWN_TORCHRUN = re.compile(r"\s+--standalone\s+--nproc-per-node=(\S+)(\s+--)?")
_MEMORY = (
    "This limit now has to cover a process for each GPU, each with its own copy of what the script keeps in "
    "memory. Multiply it by the GPUs of a node, unless it has that much to spare."
)


def _find(project: Project) -> Iterator[Diagnosis]:
    support = project.support_files
    if not project.shell_scripts or not support:
        return
    scripts = {it.script.path: Script(project, it) for it in project.fact(entry_points) if it.is_converted}
    left_alone: dict[Script, list[Launch]] = {}
    for source in project.shell_scripts:
        echoed: set[int] = set()
        limit = None
        for launch in launches(source):
            if not (script := scripts.get(launch.started(project))):
                continue
            if selects_own_path(script.entry, given_options(launch.arguments)):
                continue
            job = Job(launch)
            gpus = _gpus(job, script)
            if gpus or (job.starts_copies and not launch.is_torchrun):
                yield from _diagnose(job, script, gpus, echoed)
            elif not launch.is_torchrun:
                left_alone.setdefault(script, []).append(launch)
            if launch.is_torchrun and not job.has_one_gpu:
                limit = limit or job.memory_limit
        if limit:
            yield Diagnosis((source, limit.start()), _MEMORY, is_note=True)
    if all("DDP_VISIBLE_DEVICES" in source.text for source in support if "def setup(" in source.text):
        yield from (_note(script, commands) for script, commands in left_alone.items())


def _gpus(job: Job, script: Script) -> Gpus | None:
    """The GPUs for a command's torchrun form. None if the command is left as it is."""
    if job.launch.is_torchrun:  # an earlier release wrote these without reading the #SBATCH header
        written = _OWN_TORCHRUN.fullmatch(job.launch.match["options"])
        return Gpus(written[1]) if written else None
    gpus = script.options.gpus_of(job.launch)
    is_one = job.has_one_gpu and not job.starts_copies and job.place_for_srun is None
    return None if is_one and gpus == Gpus("gpu") else gpus


def _diagnose(job: Job, script: Script, gpus: Gpus | None, echoed: set[int]) -> Iterator[Diagnosis]:
    launch, path = job.launch, script.entry.script.path
    srun_at = None if launch.is_torchrun else job.place_for_srun
    is_spread = job.starts_copies or srun_at is not None
    variables = _signal_variables(job, script)
    if reason := obstacle(job, script, gpus, is_spread):
        yield Diagnosis((launch.source, launch.start), f"{path} has no torchrun form here: {reason}")
    elif gpus and (is_spread or variables or not launch.is_torchrun):
        variables |= {"CUDA_VISIBLE_DEVICES": gpus.to_select} if gpus.to_select else {}
        torchrun = Torchrun(gpus.count, is_spread, variables, job.new_srun, srun_at)
        edits = list(torchrun.edits(launch))
        if echo := next((it for it in launch.echoes() if it.start not in echoed), None):
            echoed.add(echo.start)
            edits += torchrun.edits(echo, is_printed=True)
        yield Diagnosis((launch.source, launch.start), _message(job, path), fix(*edits))


def _message(job: Job, path: str) -> str:
    if job.starts_copies:
        return f"srun starts {path} as a separate job on each node. The fix joins them with torchrun."
    if job.launch.is_torchrun:
        return f"torchrun would end {path} before it has handled a signal. The fix makes it wait."
    return f"{path} is started as one process, on DataParallel. The fix starts it with torchrun."


def _signal_variables(job: Job, script: Script) -> dict[str, str]:
    """The variables that torchrun needs to pass signals on, and that the command does not set yet."""
    launch = job.launch
    signals = script.signals + user_signals(launch.source.text) + [job.signal] * bool(job.signal)
    if not (signals or script.has_handler):
        return {}
    present = " ".join([launch.lead, *launch.earlier(_EXPORTED)])
    return {name: value for name, value in signal_variables(signals).items() if f"{name}=" not in present}


def _note(script: Script, commands: list[Launch]) -> Diagnosis:
    first, more = commands[0], len(commands) - 1
    command = f"This command, like {more} more," if more else "This command"
    advice = f"without an edit, run `DDP_VISIBLE_DEVICES=0,1,2,3 bash {shlex.quote(first.source.path)}`"
    if any(left_to_the_arguments(script.project, script.entry)):
        advice = "for one batch, pass the option that switches the wrap on"
    message = f"{command} stays, since it may be meant for one GPU. To use several {advice}."
    return Diagnosis((first.source, first.start), message, is_note=True)


RULE = Rule(
    name="launch-line",
    group="ddp",
    title="Start converted scripts with torchrun",
    finds="Commands in shell and Slurm scripts that start a converted script with `python` or `uv run`.",
    why="""
        Started with `python`, a converted script still runs on DataParallel in one process. torchrun starts
        one process for each GPU.
    """,
    error="",
    remedy="""
        The fix replaces `python` with `torchrun` and keeps the script's arguments. The number of ranks is
        that of the GPUs which the command names, in `CUDA_VISIBLE_DEVICES` or an option such as
        `--gpu_ids 0,1`, or in that option's default. Otherwise it is that of all visible GPUs, and the
        command then needs a GPU.

        A command stays if it may be meant for one GPU or the CPU: it has `--gpu 1` or `--gpu $ID`, say, or
        lacks the flag that switches DataParallel on.
        [`DDP_VISIBLE_DEVICES`](../clusters.md#launch-scripts-for-one-gpu) runs it on several without an edit.

        In a [job script](../clusters.md#what-becomes-of-a-job-script) the fix reads the `#SBATCH` header.
        Several nodes get one `srun torchrun` with a rendezvous, and signals reach the script's handlers.
        `uv run`, `conda run` and `apptainer exec` stay in front, and an `echo` of the command changes too.
        There is no fix if srun starts several tasks on a node, or if the job script needs an exit code that
        torchrun does not pass on. The finding then says what to change.
    """,
    example=Example(
        before="CUDA_VISIBLE_DEVICES=0,1 python train.py --lr 0.1",
        after="CUDA_VISIBLE_DEVICES=0,1 torchrun --standalone --nproc-per-node=2 train.py --lr 0.1",
        path="train.sh",
    ),
    find=_find,
)

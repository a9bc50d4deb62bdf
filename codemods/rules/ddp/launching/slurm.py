"""What a job script's `#SBATCH` header and its `srun` ask of Slurm.

#SBATCH --nodes=2 --gpus-per-node=4
srun python train.py
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from codemods.rules.ddp.launching.commands import GAP, WORD, Launch, words

_DIRECTIVE = re.compile(r"^[ \t]*#SBATCH[ \t]+([^#\r\n]*)", re.MULTILINE)
_COMMAND = re.compile(r"^\ufeff?[ \t]*[^#\s\ufeff].*", re.MULTILINE)
_SHORT = {"N": "nodes", "n": "ntasks", "c": "cpus-per-task", "G": "gpus", "w": "nodelist", "r": "relative"}
_INHERITED = re.compile(r"\$\{?SLURM_(NNODES|JOB_NUM_NODES|NTASKS|NTASKS_PER_NODE)\}?")
_SIGNAL_NUMBERS = {"1": "HUP", "2": "INT", "3": "QUIT", "10": "USR1", "12": "USR2", "15": "TERM"}
_SHELL_WORDS = re.compile(
    rf"(?:[\s({{]|\\\r?\n)*(?:(?:if|then|else|do|!|time|exec|nohup|timeout{GAP}\S+|\w+={WORD}){GAP})*"
)
# These choose an environment on the node where they run, so srun goes in front of them.
_ENVIRONMENT = re.compile(
    rf"(\S*/)?((uv|poetry|pipenv|pdm|pixi|conda|mamba|micromamba){GAP}run|(apptainer|singularity){GAP}exec|env)\b"
)
_NODE_LOCAL = re.compile(
    r"^[^#\n]*(TMPDIR|LOCAL_?SCRATCH|/tmp\b|/dev/shm|/[\w/]*(local_?|\bl)scratch)", re.I | re.M
)


def _options(given: list[str]) -> Iterator[tuple[str, str]]:
    """The options among these words, by their long names, up to the first word that is none."""
    is_value = False
    for word, following in pairwise([*given, ""]):
        option = re.fullmatch(r"--([\w-]+)=?(.*)|-(\w)=?(.*)", word)
        if not option and not is_value:
            return
        is_value = bool(option and not (option[2] or option[4]))
        if option:
            name = option[1] or _SHORT.get(option[3], option[3])
            yield re.sub("^tasks-", "ntasks-", name), following if is_value else option[2] or option[4]


@dataclass(frozen=True)
class Job:
    """The Slurm options that apply to one command. There are none outside a job script without srun."""

    launch: Launch

    @cached_property
    def _lines(self) -> list[re.Match[str]]:
        """The `#SBATCH` lines. sbatch reads those up to the first command of the file or here-document."""
        text = self.launch.source.text
        if "#SBATCH" not in text:
            return []
        start = self._here_document
        end = _COMMAND.search(text, start)
        return list(_DIRECTIVE.finditer(text, start, end.start() if end else len(text)))

    @cached_property
    def _here_document(self) -> int:
        """The offset of the job script if it is a here-document, else 0."""
        above = self.launch.source.text[: self.launch.start]
        found = re.finditer(r"^[^#\n]*<<.*\n(?=(?:\s*#.*\n)*?\s*#SBATCH)", above, re.MULTILINE)
        return max((match.end() for match in found), default=0)

    @cached_property
    def header(self) -> dict[str, str]:
        return {name: value for line in self._lines for name, value in _options(words(line[1]))}

    @cached_property
    def srun(self) -> dict[str, str] | None:
        """The options of the command's own srun, if it has one."""
        found = re.search(r"(?<![\w-])srun\s(.*)", self.launch.lead, re.DOTALL)
        return found and {name: it for name, it in _options(words(found[1])) if not _INHERITED.fullmatch(it)}

    @property
    def asked(self) -> dict[str, str]:
        return self.header | (self.srun or {})

    @property
    def has_several_tasks(self) -> bool:
        """Whether srun would start the command more than once. It starts one task on each node by default."""
        asked = self.asked
        if "ntasks" in asked:
            return asked["ntasks"] != "1"
        may_spread = "nodes" not in asked and "gpus" in asked and not self.has_one_gpu
        return asked.get("nodes", "1") != "1" or may_spread or not self.has_one_task_per_node

    @property
    def starts_copies(self) -> bool:
        """Whether srun starts several copies. `SLURM_STEP_NUM_TASKS=1` marks those as intended."""
        is_meant = "SLURM_STEP_NUM_TASKS=1" in self.launch.lead
        return self.srun is not None and self.has_several_tasks and not is_meant

    @property
    def has_one_task_per_node(self) -> bool:
        asked = self.asked
        if "ntasks-per-node" in asked:
            return asked["ntasks-per-node"] == "1"
        if "ntasks" in asked:
            return asked["ntasks"] in ("1", asked.get("nodes"))
        return "ntasks-per-gpu" not in asked and not {"gpus", "gpus-per-task"} <= asked.keys()

    @property
    def has_one_gpu(self) -> bool:
        """Whether the job has one GPU on each node."""
        asked = self.asked
        counts = [asked[name] for name in ("gpus", "gpus-per-node") if name in asked]
        counts += [it for it in asked.get("gres", "").split(",") if it.split(":")[0] == "gpu"]
        if not counts and "gpus-per-task" in asked and self.has_one_task_per_node:
            counts = [asked["gpus-per-task"]]
        return len(counts) == 1 and bool(re.fullmatch(r"(.*:)?1|gpu(:[a-zA-Z][\w.-]*)?", counts[0]))

    @property
    def includes_first_node(self) -> bool:
        """Whether the tasks run on all of the job's nodes, and so on the one that runs the job script."""
        own = self.srun or {}
        chosen = own.keys() & {"nodes", "ntasks", "nodelist", "relative"}
        is_whole = all(own[name] == self.header.get(name, self.header.get("nodes")) for name in chosen)
        return bool(self.header) and not self._here_document and is_whole

    @property
    def place_for_srun(self) -> int | None:
        """Where to add srun to a command that uses one of the job's several nodes. None to add none."""
        launch = self.launch
        if self.srun is not None or self.header.get("nodes", "1") == "1" or not self.has_several_tasks:
            return None
        if launch.is_in_background or _NODE_LOCAL.search(launch.source.text) or not self.includes_first_node:
            return None
        rest = _SHELL_WORDS.sub("", launch.lead, count=1)
        return launch.start - len(rest) if not rest or _ENVIRONMENT.match(rest) else None

    @property
    def new_srun(self) -> str:
        """The srun to add. It repeats the CPUs and the environment, which it does not always inherit."""
        cpus = " --cpus-per-task=$SLURM_CPUS_PER_TASK" * ("cpus-per-task" in self.header)
        return f"srun{cpus}{' --export=ALL' * ('export' in self.header)} "

    @property
    def signal(self) -> str:
        """The signal that `--signal` sends before the time limit, such as `SIGUSR1`."""
        name = re.sub(r"^[BR]*:|@.*", "", self.asked.get("signal", "").upper()).removeprefix("SIG")
        return name and f"SIG{_SIGNAL_NUMBERS.get(name, name)}"

    @property
    def memory_limit(self) -> re.Match[str] | None:
        """The header's line with a limit that does not grow with the GPUs."""
        return next((it for it in self._lines if re.search(r"--mem(-per-cpu)?[= ]+[1-9]", it[1])), None)

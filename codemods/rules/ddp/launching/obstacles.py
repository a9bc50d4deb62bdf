"""Why a command cannot become a torchrun command without a decision by its owner."""

import re

from codemods.rules.ddp.launching.requested_gpus import Gpus
from codemods.rules.ddp.launching.slurm import Job
from codemods.rules.ddp.launching.started_script import Script

_COPIES = "If the tasks are meant as separate runs, put `env SLURM_STEP_NUM_TASKS=1` after srun's options."
_FILE_INSTEAD = "Let the script leave a file when it wants to be resubmitted, and test for that."
# 124 and 137 come from `timeout`, and not from the script.
_OWN_CODE = r"(?!(0|124|137)\b)\d+"


def obstacle(job: Job, script: Script, gpus: Gpus | None, is_spread: bool) -> str:
    """Why a command cannot be rewritten, or empty. `is_spread` says that srun starts several tasks."""
    if job.launch.match["uv"] and script.has_inline_dependencies:
        return "uv installs its inline dependencies only for `uv run SCRIPT`. Move them to pyproject.toml."
    reason = _of_tasks(job, script, gpus) if is_spread else ""
    return reason or ("" if job.launch.is_torchrun else _of_exit_code(job, script))


def _of_tasks(job: Job, script: Script, gpus: Gpus | None) -> str:
    copies = f" {_COPIES}" * (job.srun is not None)
    if name := script.task_variable:
        return f"it reads {name}, so its tasks may do different work. For one job, remove that.{copies}"
    if not job.has_one_task_per_node:
        return (
            "torchrun needs one task on each node, and starts the ranks itself. Ask for `--nodes` with "
            "`--ntasks-per-node=1` in place of other task counts, and give that task all of the node's "
            f"`--cpus-per-task` and `--gpus-per-node`.{copies}"
        )
    if gpus is None:
        return f"srun starts it on each node with options for one GPU. Ask for `--ntasks=1`.{copies}"
    if not job.includes_first_node:
        return (
            "no host is known for the rendezvous. Put the command in a job script of its own, whose "
            f"`#SBATCH --nodes` it uses in full.{copies}"
        )
    is_waited_for = re.match(r"((?!\b(done|srun)\b).)*\bwait\b", job.launch.following, re.DOTALL)
    if job.launch.is_in_background and not is_waited_for:
        return (
            "overlapping runs would use the same rendezvous port. Put `wait` after each, or use a job array."
        )
    return ""


def _of_exit_code(job: Job, script: Script) -> str:
    launch = job.launch
    if not re.search(r"\$\?|sbatch|scontrol", launch.source.text):
        return ""
    # A command in the background has its exit code read after `wait`.
    after = launch.following.partition("wait")[2] if launch.is_in_background else launch.following
    next_line = re.match(r".*(\n\s*(#.*\n\s*)*.*)?", after)
    read = re.search(r"(?:(\w+)=\"?)?\$\?", next_line[0]) if next_line else None
    if read:
        status = rf"\$\{{?{read[1] or '[?]'}\}}?\"?"
        if re.search(rf"{status}\s*(-eq|-ne|[=!]=?)\s*\"?{_OWN_CODE}|{status}\s+in\b", after):
            return (
                f"the lines below test its exit code, and torchrun turns each but 0 into 1. {_FILE_INSTEAD}"
            )
    is_tested = read or re.match(r".*(&&|\|\|)", after) or re.search(r"\bif\b", launch.lead)
    ends_on_failure = re.search(r"^\s*set\s+-\w*e|^#!.*\s-\w*e", launch.source.text, re.MULTILINE)
    resubmits = re.search(r"^[^#\n]*\b(sbatch|scontrol\s+requeue)\b", after, re.MULTILINE)
    is_ignored = re.match(r".*\|\|\s*(true\b|:)", after)
    if script.has_handler and resubmits and (is_tested or ends_on_failure) and not is_ignored:
        return (
            "the job is resubmitted according to the exit code, and after a signal torchrun's is always 1. "
            f"{_FILE_INSTEAD} Put `|| true` after the command."
        )
    return ""

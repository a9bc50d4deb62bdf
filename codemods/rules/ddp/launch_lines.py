"""Starts converted scripts with torchrun in shell scripts."""

import re
from collections.abc import Iterator
from posixpath import join, normpath

from codemods.analysis.imports import folders_above
from codemods.analysis.project import SUPPORT_FILE, Project
from codemods.analysis.source import Source
from codemods.analysis.syntax import module_of
from codemods.editing.edits import Splice, fix
from codemods.rules.base import Diagnosis, Example, Rule

_GAP = r"(?:[ \t]|\\\r?\n)+"
_LAUNCH = re.compile(
    rf"""(?<![^\s;&|(])(?P<python>(?:[^\s;&|("']*/)?python[\d.]*|"?\$\{{?PYTHON\w*\}}?"?)(?:{_GAP}-u)?
    (?={_GAP}(?:-m{_GAP}(?P<module>[\w.]+)|(?P<script>[^\s;&|]+\.py["']?)(?![\w.]))
    (?P<arguments>(?:\\\r?\n|[^\n;&|])*))""",
    re.VERBOSE,
)
_VISIBLE = re.compile(r"""CUDA_VISIBLE_DEVICES=["']?([^\s"';]*)""")
_EXPORTED = re.compile(rf"^\s*export\s+{_VISIBLE.pattern}", re.MULTILINE)
_GPU_LIST = re.compile(r"""--(?:gpu|device|cuda)[\w-]*[= ]+["']?(\d+(?:[, ]\d+)+)(?![\w>])""")
_ONE_GPU = re.compile(r"--(gpus|gpu[_-]ids|devices|device[_-]ids)[= ]+-?\d+(?![\w,])")
_GPU_COUNT = re.compile(r"--n(?:um)?[_-]?gpus?[= ]+(\d+)")
# torchrun reads the script's options too, and refuses one that abbreviates two of its own.
_TORCHRUN_OPTIONS = """nnodes nproc-per-node rdzv-backend rdzv-endpoint rdzv-id rdzv-conf standalone
    max-restarts monitor-interval start-method role module no-python run-path log-dir logs-specs redirects
    tee local-ranks-filter node-rank master-addr master-port local-addr numa-binding event-log-handler
    signals-to-handle duplicate-stdout-filters virtual-local-rank shutdown-timeout""".split()  # noqa: SIM905


def _find(project: Project) -> Iterator[Diagnosis]:
    if not any(path.endswith(SUPPORT_FILE) for path in project.sources):
        return
    converted = {module_of(call).path for call in project.calls_to("ddp_support.setup")}
    for source in project.shell_scripts:
        for launch in _LAUNCH.finditer(source.text):
            before = re.split(r"(?<!\\)(?<!\\\r)\n", source.text[: launch.start()])[-1]
            if _is_command(before) and (path := _started(project, source, launch)) in converted:
                yield from _with_torchrun(source, launch, before, path)


def _is_command(before: str) -> bool:
    is_quoted = before.count('"') % 2 or before.count("'") % 2
    return not is_quoted and not re.search(r"(^|\s)#|\b(echo|printf|mpirun|torchrun)\b[^;&|]*$", before)


def _started(project: Project, source: Source, launch: re.Match[str]) -> str | None:
    """The file that a command runs, if one fits: from the folder of the last `cd`, or of the shell script."""
    if launch["module"]:
        stem = launch["module"].replace(".", "/")
        names = [f"{stem}.py", f"{stem}/__main__.py"]
    else:
        names = [re.sub(r"""^.*[$})][^/]*/|["']""", "", launch["script"])]
    moves = re.findall(r"\bcd\s+[\"']?([\w./-]+)", source.text[: launch.start()])[-1:]
    folders = [join(folder, move) for move in (*moves, "") for folder in folders_above(source.path)]
    paths = [normpath(join(folder, name)) for folder in folders for name in names]
    if found := next((path for path in paths if path in project.sources), None):
        return found
    endings = tuple("/" + normpath(name).lstrip("./") for name in names)
    fitting = [module.path for module in project.modules if f"/{module.path}".endswith(endings)]
    return fitting[0] if len(fitting) == 1 else None


def _with_torchrun(
    source: Source, launch: re.Match[str], before: str, path: str | None
) -> Iterator[Diagnosis]:
    arguments, prefix, count = launch["arguments"], "", "gpu"
    visible = (_EXPORTED.findall(source.text[: launch.start()]) + _VISIBLE.findall(before))[-1:]
    if listed := _GPU_LIST.search(arguments):
        gpus = re.split("[, ]", listed[1])
        count = str(len(gpus))
        if not visible and gpus != [str(index) for index in range(len(gpus))]:
            prefix = f"{'env ' * bool(before.strip())}CUDA_VISIBLE_DEVICES={','.join(gpus)} "
    elif counted := _GPU_COUNT.search(arguments):
        count = counted[1]
    elif visible and re.fullmatch(r"[\d,-]*", visible[0]):
        count = str(len(visible[0].strip(",").split(",")))
    if count in ("0", "1") or (not listed and _ONE_GPU.search(arguments)):
        return
    is_plain = re.fullmatch(r"python3?", launch["python"])
    launcher = "torchrun" if is_plain else f"{launch['python']} -m torch.distributed.run"
    command = f"{prefix}{launcher} --standalone --nproc-per-node={count}"
    edits = [Splice(source, launch.start(), launch.end(), command)]
    options = (option.replace("_", "-") for option in re.findall(r"(?<!\S)--([\w-]+)", arguments))
    if any(known.startswith(option) for option in options for known in _TORCHRUN_OPTIONS):
        name = launch.start("module" if launch["module"] else "script")
        edits.append(Splice(source, name, name, "-- "))
    message = f"{path} is started as one process, on DataParallel. The fix starts it with torchrun."
    yield Diagnosis((source, launch.start()), message, fix(*edits))


RULE = Rule(
    name="launch-line",
    group="ddp",
    title="Start converted scripts with torchrun",
    finds="Commands in shell and Slurm scripts that start a converted script with `python`.",
    why="""
        Started with `python`, a converted script still runs on DataParallel in one process. torchrun starts
        one process for each GPU.
    """,
    error="",
    remedy="""
        The fix replaces `python` with `torchrun` and keeps the script's arguments. The number of ranks is
        that of the GPUs which the command names, in `CUDA_VISIBLE_DEVICES` or an option such as
        `--gpu_ids 0,1`; otherwise it is that of all visible GPUs. A command that is held to one GPU stays.
    """,
    example=Example(
        before="CUDA_VISIBLE_DEVICES=0,1 python train.py --lr 0.1",
        after="CUDA_VISIBLE_DEVICES=0,1 torchrun --standalone --nproc-per-node=2 train.py --lr 0.1",
        path="train.sh",
    ),
    find=_find,
)

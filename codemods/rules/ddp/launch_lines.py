"""Starts converted scripts with torchrun in shell scripts."""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from posixpath import join, normpath

from codemods.analysis.imports import folders_above
from codemods.analysis.project import SUPPORT_FILE, Project
from codemods.analysis.source import Source
from codemods.analysis.syntax import argument, string
from codemods.editing.edits import Splice, fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.ddp.conditions import guards_of_wraps
from codemods.rules.ddp.one_gpu import origins
from codemods.rules.ddp.scripts.entry_points import EntryPoint, entry_points
from codemods.rules.ddp.tracing import options, setting_name

_GAP = r"(?:[ \t]|\\\r?\n)+"
_WORD = r"""(?:"[^"\n]*"|'[^'\n]*'|\$\([^)]*\)+|(?!\\\r?\n)[^\s;&|)])+"""
_LAUNCH = re.compile(
    rf"""(?<![^\s;&|(])(?P<python>(?:[^\s;&|("']*/)?python(?:3[\d.]*)?|"?\$\{{?PYTHON\w*\}}?"?)(?:{_GAP}-u)?
    (?={_GAP}(?:-m{_GAP}(?P<module>[\w.]+)|(?P<script>[^\s;&|]+\.py["']?)(?![\w.]))
    (?P<arguments>(?:{_GAP}(?!\#){_WORD})*))""",
    re.VERBOSE,
)
_NO_LAUNCH = re.compile(r"\b(echo|printf|mpirun|mpiexec|horovodrun|torchrun|distributed\.(run|launch))\b")
_VISIBLE = re.compile(r"""CUDA_VISIBLE_DEVICES=["']?([^\s"';]*)""")
_EXPORTED = re.compile(rf"^[^#\n]*\bexport\s[^#\n;&|]*{_VISIBLE.pattern}", re.MULTILINE)
_MOVE = re.compile(r"""(?m)^[ \t]*#.*|\bcd\s+["']?([^\s;&|"')]+)""")
_GPU_OPTION = re.compile(r"(gpu|device|cuda)s?(_?(ids?|idx|index|list|ranks|(visible_)?devices?))?")
_COUNT_OPTION = re.compile(r"n(um)?_?gpus?|gpus?_?(num|count)")
_CPU_OPTION = re.compile(r"(use_)?cpu|(no|disable)_?(cuda|gpu)")
_ANY_GPU = ("", "cuda", "cuda:0", "gpu", "all", "auto", "true")
_TORCHRUN_OPTIONS = """nnodes nproc-per-node rdzv-backend rdzv-endpoint rdzv-id rdzv-conf standalone
    max-restarts monitor-interval start-method role module no-python run-path log-dir logs-specs redirects
    tee local-ranks-filter node-rank master-addr master-port local-addr numa-binding event-log-handler
    signals-to-handle duplicate-stdout-filters duplicate-stderr-filters virtual-local-rank shutdown-timeout
    log-line-prefix-template print-completion""".split()  # noqa: SIM905


def confuses_torchrun(words: Iterable[str]) -> bool:
    """torchrun reads a script's options too, and refuses one that abbreviates two of its own.

    `--` in front of the script stops that.
    """
    names = (word[2:].partition("=")[0].replace("_", "-") for word in words if word.startswith("--"))
    return any(known.startswith(name) for name in names for known in _TORCHRUN_OPTIONS)


def _find(project: Project) -> Iterator[Diagnosis]:
    if not project.shell_scripts or not any(path.endswith(SUPPORT_FILE) for path in project.sources):
        return
    converted = {entry.script.path: entry for entry in project.fact(entry_points) if entry.is_converted}

    @cache
    def switching(path: str) -> set[str]:
        flags = [it for it, _ in guards_of_wraps(project, converted[path]) if it.kind == "flag" and it.on]
        given = (origin.value for flag in flags for origin in origins(project, flag.node))
        return {setting_name(node) for node in (*(flag.node for flag in flags), *given) if node}

    for source in project.shell_scripts:
        for launch in _LAUNCH.finditer(source.text):
            before = _start_of_command(source, launch.start())
            if before is not None and (entry := converted.get(_started(project, source, launch))):
                yield from _with_torchrun(source, launch, before, entry, switching(entry.script.path))


@lru_cache(maxsize=2)
def _matches(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    return list(pattern.finditer(text))


def _earlier(pattern: re.Pattern[str], launch: re.Match[str]) -> list[str]:
    return [
        match[1]
        for match in _matches(pattern, launch.string)
        if match[1] is not None and match.end() <= launch.start()
    ]


def _start_of_command(source: Source, offset: int) -> str | None:
    """What the command has before `offset`. None in a comment, in a string or after another launcher."""
    first, _ = source.position(offset)
    while first > 1 and source.line(first - 1).endswith(("\\\n", "\\\r\n")):
        first -= 1
    line = source.text[source.line_starts[first - 1] : offset]
    command = re.split("[;&|]", line)[-1]
    unquoted = re.sub(r""""[^"]*"|'[^']*'""", "", line)
    return None if re.search(r"""["']|(^|\s)#""", unquoted) or _NO_LAUNCH.search(command) else command


def _started(project: Project, source: Source, launch: re.Match[str]) -> str:
    """The file that a command runs, if one fits: from the folder of the last `cd`, or of the shell script."""
    if launch["module"]:
        stem = launch["module"].replace(".", "/")
        names = [f"{stem}.py", f"{stem}/__main__.py"]
    else:
        names = [re.sub(r"""^.*[$})][^/]*/|["']""", "", launch["script"])]
    moves = _earlier(_MOVE, launch)
    # A variable or an absolute path tends to name the project itself.
    move = moves[-1] if moves and re.fullmatch(r"[\w.][\w./-]*", moves[-1]) else ""
    files = {*project.sources, *project.unreadable}
    steps = [move] if move.strip("./") else [move, ""]  # `cd ..` may only undo another
    folders = (join(folder, step) for step in steps for folder in folders_above(source.path))
    paths = (normpath(join(folder, name)) for folder in folders for name in names)
    if found := next((path for path in paths if path in files), None):
        return found
    endings = tuple("/" + normpath(join(move, name)).lstrip("./") for name in names)
    fitting = [path for path in files if f"/{path}".endswith(endings)]
    return fitting[0] if len(fitting) == 1 else ""


def _with_torchrun(
    source: Source, launch: re.Match[str], before: str, entry: EntryPoint, switching: set[str]
) -> Iterator[Diagnosis]:
    words = [re.sub("[\"']", "", word) for word in re.findall(_WORD, launch["arguments"])]
    exported = _earlier(_EXPORTED, launch)
    inline = _VISIBLE.findall(before)
    visible = (exported + inline)[-1] if exported or inline else None
    gpus = _gpus(_given(words), entry, switching, visible)
    if gpus is None:
        return
    prefix, count = "", gpus if isinstance(gpus, str) else str(len(gpus))
    if isinstance(gpus, list) and gpus != [str(index) for index in range(len(gpus))]:
        if visible is None:
            prefix = f"{'env ' * bool(before.strip())}CUDA_VISIBLE_DEVICES={','.join(gpus)} "
        elif gpus != _numbers(visible):
            return  # these are positions among the visible GPUs, and ranks would take the first ones
    elif count == "gpu" and _numbers(visible) and (inline or len(set(exported)) == 1):
        count = str(len(_numbers(visible)))
    is_plain = re.fullmatch(r"python3?", launch["python"])
    launcher = "torchrun" if is_plain else f"{launch['python']} -m torch.distributed.run"
    command = f"{prefix}{launcher} --standalone --nproc-per-node={count}"
    edits = [Splice(source, launch.start(), launch.end(), command)]
    if confuses_torchrun(words) or any(re.match(r"\$\{?[@*]", word) for word in words):
        name = launch.start("module" if launch["module"] else "script")
        edits.append(Splice(source, name, name, "-- "))
    message = (
        f"{entry.script.path} is started as one process, on DataParallel. The fix starts it with torchrun."
    )
    yield Diagnosis((source, launch.start()), message, fix(*edits))


def _gpus(
    given: dict[str, str], entry: EntryPoint, switching: set[str], visible: str | None
) -> list[str] | str | None:
    """The GPUs that a command uses, or their number as torchrun takes it. None if it may be one or none.

    `switching` names the flags, such as `multi_gpu`, that switch a wrap on.
    """
    declared = [
        call for module in entry.reach.modules for call in options(module).values() if call in entry.reach
    ]
    flags = [call for call in declared if not switching.isdisjoint(_names(call))]
    flags = [call for call in flags if string(argument(call, None, "action")) == "store_true"]
    if flags and all(given.keys().isdisjoint(_names(call)) for call in flags):
        return None
    if visible is not None and re.fullmatch(r"(-?\d+,?)?", visible):
        return None
    if any(
        _CPU_OPTION.fullmatch(name) and value.lower() in ("", "1", "true") for name, value in given.items()
    ):
        return None
    defaults = {name: _literal(_default(call)) for call in declared for name in _names(call)}
    for values in (
        given,
        {} if visible else {name: defaults[name] for name in defaults if name not in given},
    ):
        named = [value for name, value in values.items() if _GPU_OPTION.fullmatch(name)]
        if listed := next((gpus for gpus in map(_numbers, named) if len(gpus) > 1), None):
            return listed
        counts = (value for name, value in values.items() if _COUNT_OPTION.fullmatch(name) and value)
        if count := next(counts, None):
            return count if re.fullmatch(r"[2-9]|[1-9]\d+|\$\w+|\$\{\w+\}", count) else None
        if not flags and any(value.lower() not in _ANY_GPU and value != visible for value in named):
            return None
    return "gpu"


def _given(words: list[str]) -> dict[str, str]:
    """A command's options, each with its values, up to a redirection."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if option := re.fullmatch(r"--?([A-Za-z][\w-]*)=?(.*)", word):
            values = found[option[1].replace("-", "_")] = [option[2]] if option[2] else []
        elif re.match(r"\d?[<>]", word):
            values = []
        else:
            values.append(word)
    return {name: " ".join(values) for name, values in found.items()}


def _names(declaration: ast.Call) -> list[str]:
    return [flag.lstrip("-").replace("-", "_") for flag in map(string, declaration.args) if flag]


def _default(declaration: ast.Call) -> ast.expr | None:
    return argument(declaration, None, "default")


def _literal(node: ast.expr | None) -> str:
    """A default as it would be typed; empty if it is computed."""
    if isinstance(node, ast.List | ast.Tuple):
        return " ".join(map(_literal, node.elts))
    value = node.value if isinstance(node, ast.Constant) else None
    return "" if value is None or isinstance(value, bool) else str(value)


def _numbers(value: str | None) -> list[str]:
    return re.findall(r"\d+", value) if value and re.fullmatch(r"[\d, \[\]]+", value) else []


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
        `--gpu_ids 0,1`, or in that option's default. Otherwise it is that of all visible GPUs, and the
        command then needs a GPU.

        A command stays if it may be meant for one GPU or the CPU: it has `--gpu 1` or `--gpu $ID`, say, or
        lacks the flag that switches DataParallel on.
    """,
    example=Example(
        before="CUDA_VISIBLE_DEVICES=0,1 python train.py --lr 0.1",
        after="CUDA_VISIBLE_DEVICES=0,1 torchrun --standalone --nproc-per-node=2 train.py --lr 0.1",
        path="train.sh",
    ),
    find=_find,
)

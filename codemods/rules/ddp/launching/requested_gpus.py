"""The GPUs that a command uses, going by its variables, its options and their defaults.

CUDA_VISIBLE_DEVICES=0,1 python train.py
python train.py --gpu_ids 2,3
"""

import ast
import re
from dataclasses import dataclass

from codemods.analysis.inference.project import Project
from codemods.analysis.source.script_options import options, setting_name
from codemods.analysis.source.syntax import argument, string
from codemods.rules.ddp.edits.one_gpu_wraps import gpu_origins
from codemods.rules.ddp.edits.wrap_conditions import guards_of_wraps
from codemods.rules.ddp.launching.commands import Launch, given_options
from codemods.rules.ddp.scripts.entry_points import EntryPoint

_VISIBLE = re.compile(r"""CUDA_VISIBLE_DEVICES=["']?([^\s"';]*)""")
_EXPORTED = re.compile(rf"^[^#\n]*\bexport\s[^#\n;&|]*{_VISIBLE.pattern}", re.MULTILINE)
_GPU_OPTION = re.compile(r"(gpu|device|cuda)s?(_?(ids?|idx|index|list|ranks|(visible_)?devices?))?")
_COUNT_OPTION = re.compile(r"n(um)?_?gpus?|gpus?_?(num|count)")
_CPU_OPTION = re.compile(r"(use_)?cpu|(no|disable)_?(cuda|gpu)")
_ANY_GPU = ("", "cuda", "cuda:0", "gpu", "all", "auto", "true")


@dataclass(frozen=True)
class Gpus:
    count: str
    """The value for `--nproc-per-node`."""
    to_select: str = ""
    """The value for CUDA_VISIBLE_DEVICES, if that must be set."""


class ScriptOptions:
    """What a converted script's own options say about GPUs."""

    def __init__(self, project: Project, entry: EntryPoint) -> None:
        reach = entry.reach
        declared = [call for module in reach.modules for call in options(module).values() if call in reach]
        tests = [it for it, _ in guards_of_wraps(project, entry) if it.kind == "flag" and it.on]
        given = (origin.value for test in tests for origin in gpu_origins(project, test.node))
        switching = {setting_name(node) for node in (*(test.node for test in tests), *given) if node}
        flags = (call for call in declared if string(argument(call, None, "action")) == "store_true")
        self._flags = {name for call in flags if switching & {*_names(call)} for name in _names(call)}
        """The flags that switch a wrap on, such as `multi_gpu`."""
        self._defaults = {name: _literal(_default(call)) for call in declared for name in _names(call)}

    def gpus_of(self, launch: Launch) -> Gpus | None:
        """The GPUs that a command asks for. None if it may be meant for one GPU or the CPU."""
        exported, inline = launch.earlier(_EXPORTED), _VISIBLE.findall(launch.lead)
        visible = (exported + inline)[-1] if exported or inline else None
        gpus = self._named(given_options(launch.arguments), visible)
        if gpus == "gpu" and _numbers(visible) and (inline or len(set(exported)) == 1):
            return Gpus(str(len(_numbers(visible))))
        if not isinstance(gpus, list):
            return Gpus(gpus) if gpus else None
        if gpus in ([str(index) for index in range(len(gpus))], _numbers(visible)):
            return Gpus(str(len(gpus)))
        # If CUDA_VISIBLE_DEVICES is set, the numbers index into it, and the ranks would use other GPUs.
        return Gpus(str(len(gpus)), ",".join(gpus)) if visible is None else None

    def _named(self, given: dict[str, str], visible: str | None) -> list[str] | str | None:
        """The GPUs' numbers, or a value for `--nproc-per-node`, or None as in `gpus_of`."""
        if self._flags and self._flags.isdisjoint(given):
            return None
        if visible is not None and re.fullmatch(r"(-?\d+,?)?", visible):
            return None
        if any(_CPU_OPTION.fullmatch(name) and it.lower() in ("", "1", "true") for name, it in given.items()):
            return None
        defaults = {name: value for name, value in self._defaults.items() if name not in given}
        for values in (given, {} if visible else defaults):
            named = [value for name, value in values.items() if _GPU_OPTION.fullmatch(name)]
            if listed := next((gpus for gpus in map(_numbers, named) if len(gpus) > 1), None):
                return listed
            counts = (value for name, value in values.items() if _COUNT_OPTION.fullmatch(name) and value)
            if count := next(counts, None):
                return count if re.fullmatch(r"[2-9]|[1-9]\d+|\$\w+|\$\{\w+\}", count) else None
            if not self._flags and any(value.lower() not in _ANY_GPU and value != visible for value in named):
                return None
        return "gpu"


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

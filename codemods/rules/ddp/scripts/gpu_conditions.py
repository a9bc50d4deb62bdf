"""The parts of a condition that test for a GPU, for several GPUs, or for a flag that asks for several.

if torch.cuda.is_available(): ...    # presence
if n_gpu > 1 or args.multi_gpu: ...  # count, flag
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from codemods.analysis.inference.dataflow import sources
from codemods.analysis.inference.project import Project
from codemods.analysis.source.count_comparisons import tested_count
from codemods.analysis.source.script_options import setting_name
from codemods.analysis.source.syntax import last_name, string, text
from codemods.rules.ddp.scripts.entry_points import has_own_processes

SEVERAL = re.compile(r"parallel|multi_?(gpu|device|card)|mgpu|(^|_)dp($|_)|^multi$", re.I)
_ONLY_ONE = re.compile(
    r"single_?(gpu|device)"
    r"|(no[nt]?|disable|avoid|skip|without|bypass)_?(data_?parallel|parallel|multi_?gpu|dp$)",
    re.I,
)
_GPUS = re.compile(r"gpu|cuda|device", re.I)
_NO_GPU = re.compile(r"cpu|(no|disable)_?(cuda|gpu)", re.I)


@dataclass(frozen=True)
class Switch:
    """One part of a condition that is about the hardware."""

    kind: Literal["count", "flag", "presence"]
    node: ast.expr
    """The count that is compared with 1, or the whole part."""
    on: bool
    """The part's outcome on several GPUs."""

    @property
    def name(self) -> str:
        node = self.node
        if isinstance(node, ast.Call) and last_name(node.func) == "len" and node.args:
            node = node.args[0]
        return setting_name(node)


def parts(test: ast.expr, outcome: bool) -> Iterator[tuple[ast.expr, bool]]:
    if isinstance(test, ast.BoolOp):
        for value in test.values:
            yield from parts(value, outcome)
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from parts(test.operand, not outcome)
    else:
        yield test, outcome


def switch_of(project: Project, part: ast.expr, depth: int = 2) -> Switch | None:
    count, outcomes = tested_count(part)
    if count:
        if not _is_about_gpus(project, count, depth):
            return None
        if outcomes[1] != outcomes[2]:
            return Switch("count", count, outcomes[2])
        return Switch("presence", part, outcomes[1]) if outcomes[0] != outcomes[1] else None
    if isinstance(part, ast.Compare):
        other = part.comparators[0]
        # A string, or a member of an enum.
        compared = last_name(other).lower() if last_name(other).isupper() else string(other) or ""
        if compared.startswith(("cuda", "gpu", "cpu")) and isinstance(part.ops[0], ast.Eq | ast.NotEq):
            return Switch("presence", part, isinstance(part.ops[0], ast.Eq) != (compared == "cpu"))
        if string(part.left) == "," and _GPUS.search(text(other)):
            return Switch("flag", part, isinstance(part.ops[0], ast.In))
        return Switch("presence", part, True) if string(part.left) == "cuda" else None
    name = setting_name(part)
    given = sources(project, part) if depth and isinstance(part, ast.Name) else []
    if given and all(it and re.search(r"\b(isinstance|hasattr)\(", text(it)) for it in given):
        return None  # it tests the model's type, which is right without an edit
    if _ONLY_ONE.search(name) or SEVERAL.search(name):
        return Switch("flag", part, not _ONLY_ONE.search(name))
    if re.fullmatch("(use_|is_)?distributed", name, re.I) and not project.fact(_uses_distributed):
        return Switch("flag", part, True)
    if _NO_GPU.search(name):
        return Switch("presence", part, False)
    if re.search("cuda|gpu", text(part), re.I) and not re.match("(isinstance|hasattr).*Parallel", text(part)):
        return Switch("presence", part, True)
    # If the name says nothing, go by what the variable was assigned.
    for known in (switch_of(project, source, depth - 1) for source in given if source):
        if known:
            return Switch("presence" if known.kind == "presence" else "flag", part, known.on)
    return None


def _uses_distributed(project: Project) -> bool:
    """Whether the project uses torch.distributed. If not, a `distributed` flag means DataParallel."""
    uses_torchs = any(
        re.search(r"torch(\.| import )distributed|DistributedSampler", it.text) for it in project.modules
    )
    return uses_torchs or project.fact(has_own_processes)


def _is_about_gpus(project: Project, count: ast.expr, depth: int) -> bool:
    if _GPUS.search(text(count)):
        return True
    if isinstance(count, ast.Call) and last_name(count.func) == "len" and count.args:
        count = count.args[0]
    given = sources(project, count) if depth and isinstance(count, ast.Name) else []
    return any(_is_about_gpus(project, source, depth - 1) for source in given if source)


def switches(project: Project, test: ast.expr, outcome: bool | None = None) -> list[Switch]:
    """The GPU tests in a condition. With `outcome`, only those where several GPUs lead to that result."""
    found = ((switch_of(project, part), wanted) for part, wanted in parts(test, bool(outcome)))
    return [switch for switch, wanted in found if switch and (outcome is None or switch.on == wanted)]

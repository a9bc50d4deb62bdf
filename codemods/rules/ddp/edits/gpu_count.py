"""Makes code that counts GPUs count the ranks, which now share each batch.

batch_size = 32 * torch.cuda.device_count()
"""

import ast
from collections.abc import Iterator

from codemods.analysis.inference.dataflow import reads, sources
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.source.count_comparisons import tested_count
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    ancestors,
    call_taking,
    last_name,
    parent,
    statement_of,
    targets_of,
    within,
)
from codemods.rules.ddp.edits.changes import Change, is_handled, passed_through, renamed
from codemods.rules.ddp.frameworks.own_path import is_only_on_own_path
from codemods.rules.ddp.scripts.wrapper_references import convertible_references

_COUNT = words("torch.cuda.device_count torch.accelerator.device_count")


def _asks_for_any(count: ast.expr) -> bool:
    """Whether a count is only tested for being above zero."""
    outer = parent(count)
    if isinstance(outer, ast.BoolOp):
        return _asks_for_any(outer)
    tested, outcomes = tested_count(outer)
    if tested:
        return outcomes[0] != outcomes[1] == outcomes[2]
    return getattr(outer, "test", None) is count or isinstance(getattr(outer, "op", None), ast.Not)


def comes_from_count(project: Project, node: ast.expr | None, depth: int = 4) -> bool:
    """Whether a number, or the length of a list, is always that of the visible GPUs."""
    match node:
        case ast.Call(func=function) if last_name(function) == "device_count":
            return True
        case ast.Call(func=ast.Name(id="len" | "list" | "range" | "tuple"), args=[inner]):
            return comes_from_count(project, inner, depth)
        case ast.ListComp(generators=[ast.comprehension(iter=inner, ifs=[])]):
            return comes_from_count(project, inner, depth)
        case ast.Name() | ast.Attribute() if depth:
            given = sources(project, node)
            others = [it for it in given if not comes_from_count(project, it, depth - 1)]
            return len(others) < len(given) and all(it and is_only_on_own_path(project, it) for it in others)
    return False


def count_changes(project: Project, module: Module) -> Iterator[Change]:
    for call in project.calls_in(module, _COUNT):
        if not (_asks_for_any(call) or _is_ignored(project, call)):
            yield renamed(call.func, "device_count", "this would count the machine's GPUs, and not the job's")
            yield from _tests_for_any(project, call)


def _is_ignored(project: Project, call: ast.Call) -> bool:
    """Whether the count only goes into a wrapper's `device_ids`, which have no effect under torchrun."""
    takers = (outer for outer in ancestors(call) if isinstance(outer, ast.Call))
    wrap = next((taker for taker in takers if taker.func in project.fact(convertible_references)), None)
    if wrap is None or last_name(wrap.func) == "replicate":
        return False
    return not (wrap.args and call in within(wrap.args[0], ast.Call))


def _tests_for_any(project: Project, call: ast.Call) -> Iterator[Change]:
    """Keeps `"cuda" if n_gpu > 0 else "cpu"` right, since the count includes ranks on the CPU."""
    values: list[ast.expr] = [call]
    for value in values:
        taker = call_taking(value)
        whole = taker if taker and last_name(taker.func) in ("min", "int") else value
        values += [r for target in targets_of(whole) for r in reads(project, target) if r not in values]
        if _asks_for_any(value) and not is_handled(project, value):
            choice = next((o for o in ancestors(value) if isinstance(o, ast.IfExp)), statement_of(value))
            if "cuda" in ast.unparse(choice).replace("cuda.manual_seed", ""):
                yield passed_through(value, "real_gpus", "this would take ranks on the CPU for GPUs")

"""Wraps that the code itself keeps on one GPU, so that their BatchNorm sees the whole batch.

head = nn.DataParallel(head, device_ids=[0])    # beside a backbone on all GPUs
teacher = build(gpus=1)
"""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from codemods.analysis.inference.dataflow import sources
from codemods.analysis.inference.project import Project
from codemods.analysis.source import scopes
from codemods.analysis.source.script_options import options, setting_name
from codemods.analysis.source.syntax import argument, is_constant, last_name, parent, string
from codemods.rules.ddp.edits.changes import Change, is_support_call, passed_through
from codemods.rules.ddp.scripts.gpu_conditions import Switch


class Origin(NamedTuple):
    value: ast.expr | None
    """None if it is not written out."""
    is_passed: bool
    """Whether it arrives as a function's argument."""


def gpu_origins(
    project: Project, node: ast.expr | None, depth: int = 4, passed: bool = False
) -> list[Origin]:
    """Where a list of GPUs, their number or a flag comes from."""
    match node:
        case ast.Call(func=ast.Name(id="len" | "list" | "range" | "tuple"), args=[inner]):
            return gpu_origins(project, inner, depth, passed)
        case ast.ListComp(generators=[ast.comprehension(iter=inner, ifs=[])]):
            return gpu_origins(project, inner, depth, passed)
        case ast.Name() | ast.Attribute(value=ast.Name(id="self")) if depth:
            bindings = scopes.bindings(node)
            passed = passed or any(isinstance(binding, ast.arg) for binding in bindings)
            given = sources(project, node)
            return [it for source in given for it in gpu_origins(project, source, depth - 1, passed)]
        case ast.Subscript(value=ast.Name() as table) if depth and setting_name(node):
            tables = gpu_origins(project, table, depth, passed)
            if any(items := [_item(it.value, setting_name(node)) for it in tables]):
                return [Origin(item, it.is_passed) for item, it in zip(items, tables, strict=True)]
    return [Origin(node, passed)]


def _item(table: ast.expr | None, key: str) -> ast.expr | None:
    """The `1` of `{"gpus": 1}` and of `dict(gpus=1)`."""
    if isinstance(table, ast.Dict):
        items = zip(table.keys, table.values, strict=True)
        return next((it for name, it in items if string(name) == key), None)
    if isinstance(table, ast.Call) and last_name(table.func) == "dict":
        return argument(table, None, key)
    return None


def _is_one(value: ast.expr | None) -> bool:
    if isinstance(value, ast.List | ast.Tuple):
        return len(value.elts) == 1 and not isinstance(value.elts[0], ast.Starred)
    if isinstance(value, ast.Subscript):
        return ast.unparse(value.slice) in (":1", "0:1", "-1:")
    return is_constant(value, 1)


def _is_written_by_a_caller(origin: Origin, all_origins: Sequence[Origin]) -> bool:
    """Whether a caller chose this value. A default counts only if all the callers are known."""
    is_default = origin.value is not None and isinstance(parent(origin.value), ast.arguments)
    return origin.is_passed and not (is_default and any(it.value is None for it in all_origins))


def asks_for_one(project: Project, switch: Switch) -> list[ast.expr | None]:
    """For each value that a test can depend on: the value if a caller means one GPU by it, else None."""
    found = gpu_origins(project, switch.node) if switch.kind != "presence" else [Origin(None, False)]

    def means_one(value: ast.expr | None) -> bool:
        return _is_one(value) if switch.kind == "count" else is_constant(value, not switch.on)

    return [it.value if means_one(it.value) and _is_written_by_a_caller(it, found) else None for it in found]


def _device_ids(call: ast.Call) -> ast.expr | None:
    position = {"data_parallel": 2, "synchronized": 2, "replicate": None}.get(last_name(call.func), 1)
    return argument(call, position, "device_ids")


def listed_as_one(project: Project, calls: Sequence[ast.Call]) -> dict[ast.Call, list[ast.expr | None]]:
    """The wraps whose `device_ids` may name one GPU on purpose, each with its values as in `asks_for_one`.

    If every wrap of a script has `[0]`, its author just had one GPU, so those wraps are left out.
    """
    found = {call: gpu_origins(project, _bare(project, _device_ids(call))) for call in calls}
    values = [it.value for group in found.values() for it in group]
    names = {setting_name(value) for value in values if isinstance(value, ast.Attribute)}
    option_names = names & {name for module in project.modules for name in options(module)} if names else ()
    has_several = not all(map(_is_one, values))

    def is_meant(origin: Origin, group: list[Origin]) -> bool:
        if origin.is_passed and not _is_written_by_a_caller(origin, group):
            return False
        return _is_one(origin.value) and (has_several or (origin.is_passed and is_constant(origin.value, 1)))

    def has_its_own_option(group: list[Origin]) -> bool:
        return len(option_names) > 1 and any(
            it.value and setting_name(it.value) in option_names for it in group
        )

    meant = {
        call: [it.value if is_meant(it, group) else None for it in group] for call, group in found.items()
    }
    return {call: ones for call, ones in meant.items() if any(ones) or has_its_own_option(found[call])}


def _bare(project: Project, devices: ast.expr | None) -> ast.expr | None:
    if isinstance(devices, ast.Call) and is_support_call(project, devices):
        return argument(devices, 0)
    return devices


def one_gpu_changes(project: Project, calls: Sequence[ast.Call]) -> Iterator[Change]:
    for call in listed_as_one(project, calls):
        if (devices := _device_ids(call)) and not is_support_call(project, devices):
            yield passed_through(devices, "as_listed", "this would be split although it names one GPU")

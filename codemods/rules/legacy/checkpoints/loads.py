"""Matches a `torch.load` with the `torch.save` calls whose files it reads."""

import ast
from functools import partial

from codemods.analysis.inference.dataflow import assigned, follow, next_reads
from codemods.analysis.inference.project import Project
from codemods.analysis.source.syntax import (
    argument,
    call_of,
    call_taking,
    last_name,
    module_of,
    parent,
    same,
    string,
)
from codemods.rules.legacy.checkpoints.saves import Save


def read_by(project: Project, load: ast.Call, saves: list[Save]) -> list[Save]:
    """The saves that a load may read, among those that hold more than `torch.load` allows by default.

    Paths usually come from the command line, so the main evidence is which keys are read from the result.
    """
    uses = follow([load], partial(next_reads, project))
    keys = set(filter(None, map(_key, uses)))
    is_object = any(map(_is_used_as_object, uses))
    if keys:
        most = max(len(keys & (save.keys or set())) for save in saves)
        fitting = [
            save for save in saves if save.keys and 2 * len(keys & save.keys) >= max(2 * most, len(keys) + 1)
        ]
    elif any(last_name(call.func) == "load_state_dict" for call in filter(None, map(call_taking, uses))):
        return []
    else:
        fitting = [save for save in saves if save.keys is None and is_object]
    named = [save for save in (fitting if keys else saves) if _is_same_file(load, save.call)]
    nearby = [save for save in fitting if module_of(save.call) is module_of(load)]
    return [save for save in named or nearby or fitting if save.types or save.others]


def _key(use: ast.expr) -> str | None:
    """The string in `use["key"]`, `use.get("key")` or `use.pop("key")`."""
    match parent(use):
        case ast.Subscript(value=whole, slice=key, ctx=ast.Load()) if whole is use:
            return string(key)
        case ast.Attribute(attr="get" | "pop") as method if call := call_of(method):
            return string(argument(call, 0))
    return None


def _is_used_as_object(use: ast.expr) -> bool:
    """Whether the code calls a value, or reads an attribute that suggests neither a dict nor a tensor."""
    outer = parent(use)
    if isinstance(outer, ast.Attribute):
        return not hasattr(dict, outer.attr) and outer.attr not in ("shape", "size", "numpy", "view")
    return call_of(use) is not None


def _is_same_file(load: ast.Call, save: ast.Call) -> bool:
    source, target = argument(load, 0, "f"), argument(save, 1, "f")
    if source is None or target is None:
        return False
    is_one_variable = (
        module_of(load) is module_of(save)
        and same(source, target)
        and (assigned(source) == assigned(target) != [] or not isinstance(source, ast.Name))
    )
    return is_one_variable or bool(_file_names(source) & _file_names(target))


def _file_names(path: ast.expr) -> set[str]:
    """The file names that are written out in a path, such as `last.pt`."""
    parts = follow(
        [path],
        lambda node: assigned(node) or [it for it in ast.iter_child_nodes(node) if isinstance(it, ast.expr)],
    )
    names = ((string(part) or "").rpartition("/")[2] for part in parts)
    return {name for name in names if "." in name.strip(".")}

"""Values that a loader's workers pass to the training loop through shared memory.

    self.seen = torch.zeros(10).share_memory_()
    self.seen[label] += 1    # in __getitem__

A rank would see only what its own workers wrote.
"""

import ast
from collections.abc import Iterator

from codemods.analysis.inference.classes import is_constructor, own_attribute
from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.dataflow import follow, holder_reads
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import is_in_place, words
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    call_of,
    call_taking,
    function_of,
    is_load,
    last_name,
    parent,
    targets_of,
    text,
)
from codemods.rules.ddp.edits.changes import Obstacle
from codemods.rules.ddp.scripts.logging_calls import is_only_logged
from codemods.rules.ddp.scripts.workers import runs_in_worker

_MAKERS = ("Value", "Array", "RawValue", "RawArray", "Manager", "SharedMemory", "ShareableList")
_VIEWS = words("frombuffer as_array from_numpy ndarray dict list get_obj numpy reshape view")


def shared_memory_obstacles(project: Project, module: Module) -> Iterator[Obstacle]:
    made = module.calls("share_memory_")
    made += [
        it
        for it in module.calls(*_MAKERS)
        if any("multiprocessing" in name for name in project.names(it.func))
    ]
    for call in made:
        uses = _uses(project, call)
        written = [use for use in uses if _is_written(use) and runs_in_worker(project, use)]
        outside = (
            use for use in uses if not (runs_in_worker(project, use) or is_constructor(function_of(use)))
        )
        if written and any(
            not (_is_written(use) or is_only_logged(project, use) or targets_of(use)) for use in outside
        ):
            reason = (
                f"a loader's workers write to `{text(written[0])}`, and only their own rank would see that"
            )
            yield Obstacle(
                written[0], reason, "Return the values with each sample, and add them up in the loop."
            )


def _uses(project: Project, made: ast.Call) -> list[ast.expr]:
    def onward(node: ast.expr) -> Iterator[ast.expr]:
        calls = call_taking(node), call_of(parent(node))
        yield from (call for call in calls if call and last_name(call.func) in _VIEWS)
        yield from holder_reads(project, node)
        # Other code reads an attribute through the dataset.
        names = [target.attr for target in targets_of(node) if isinstance(target, ast.Attribute)]
        yield from (it for it in project.attributes(*names) if is_load(it) and not own_attribute(it))

    return [node for node in follow([made], onward) if not isinstance(node, ast.Call)]


def _is_written(use: ast.expr) -> bool:
    outer = parent(use)
    is_set = isinstance(outer, ast.Attribute) and (not is_load(outer) or is_in_place(outer.attr))
    return (
        is_set
        or bool(mutation(use))
        or (isinstance(outer, ast.Subscript) and outer.value is use and _is_written(outer))
    )

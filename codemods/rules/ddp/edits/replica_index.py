"""A replica that finds its place in the batch by the number of its GPU.

gpu = x.device.index
own = captions[gpu * len(x) : (gpu + 1) * len(x)]
"""

import ast
from collections.abc import Iterator
from functools import partial

from codemods.analysis.inference.dataflow import holder_reads
from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import call_taking, is_constant, last_name, parent, text
from codemods.rules.ddp.edits.changes import Change, passed_through


def replica_index_changes(project: Project, module: Module) -> Iterator[Change]:
    numbers: list[ast.expr] = [*module.calls("get_device", "current_device")]
    numbers += [it for it in module.attributes.get("index", ()) if "device" in last_name(it.value)]
    for node in (queue := list(filter(partial(runs_on_replica, project), numbers))):
        if _is_a_position(node):
            yield passed_through(node, "replica_index", "every replica would get index 0 here")
        elif (taker := call_taking(node)) and last_name(taker.func) == "int":
            queue.append(taker)
        else:
            queue += [read for read in holder_reads(project, node) if read not in queue]


def _is_a_position(number: ast.expr) -> bool:
    """Whether a GPU's number is used as an index into the batch, and not as a device or a cache key."""
    match parent(number):
        case ast.BinOp(left=left):
            return not text(left).startswith(("'", '"'))
        case ast.Slice():
            return True
        case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq()], comparators=[other]):
            return any(is_constant(side, index) for side in (left, other) for index in range(8))
        case ast.Subscript(value=ast.Name() as items):
            return any(isinstance(binding, ast.arg) for binding in scopes.bindings(items))
    return False

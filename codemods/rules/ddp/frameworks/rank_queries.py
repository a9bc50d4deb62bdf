"""Code that checks for a process group. Under DataParallel it found none, and that must not change.

if dist.is_initialized(): dist.all_reduce(loss)
rank = int(os.environ.get("RANK", 0))
"""

import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import ancestors, inside, last_name, parent, statement_of, text
from codemods.editing.edits import Support, replace
from codemods.rules.ddp.edits.changes import Change, Obstacle, renamed
from codemods.rules.ddp.frameworks.own_path import OwnPath, rank_variables
from codemods.rules.ddp.scripts.entry_points import EntryPoint, has_own_processes
from codemods.rules.ddp.scripts.logging_calls import is_only_logged

_IS_INITIALIZED = words("torch.distributed.is_initialized")
_NEED_A_GROUP = words("torch.distributed.get_rank torch.distributed.get_world_size")
_RANK_AND_SIZE = words("mmcv.runner.get_dist_info mmengine.dist.get_dist_info")
_FAULT = "this would switch on the script's own distributed code, although each rank has the whole batch"
_REMEDY = "Remove it, or use `ddp_support.once` for work that one rank should do."


def rank_queries(project: Project, entry: EntryPoint, path: OwnPath) -> tuple[list[Change], list[Obstacle]]:
    """The changes that hide the process group from such code, and the checks that cannot be edited.

    A check that was added after the conversion is reported, since it may mean the converted job.
    """
    modules = entry.reach.modules
    tests = [call for m in modules for call in project.calls_in(m, _IS_INITIALIZED) if call in entry.reach]
    is_hidden = bool(path.calls) or not entry.is_converted
    is_guarded = (
        project.fact(has_own_processes)
        or (tests and is_hidden)
        or any(m.calls("has_own_group") for m in modules)
    )
    tests = [call for call in tests if is_hidden or not is_only_logged(project, call)]
    changes = [renamed(call.func, "has_own_group", _FAULT) for call in tests if is_hidden]
    asking: list[ast.AST] = [] if is_hidden else [*tests]
    for module in modules:
        # These raise without a process group, so DataParallel runs skip them, or catch the error.
        calls = project.calls_in(module, _NEED_A_GROUP)
        asking += [call for call in calls if not is_guarded or _is_tried(call)]
        changes += _as_one_process(project, module)
        for name in (it for it in rank_variables(module) if "script_environ" not in text(parent(it))):
            if path.calls and (change := _hidden(name)):
                changes.append(change)
            else:
                asking.append(name)
    nodes = {statement_of(node): node for node in asking if not is_only_logged(project, node)}
    return changes, [Obstacle(node, _FAULT, _REMEDY) for node in nodes.values()]


def _is_tried(call: ast.Call) -> bool:
    blocks = (outer.body for outer in ancestors(call) if isinstance(outer, ast.Try) and outer.handlers)
    return any(inside(call, statement) for block in blocks for statement in block)


def _hidden(name: ast.Constant) -> Change | None:
    match parent(name):
        case ast.Call(func=function) if last_name(function) == "getenv":
            return Change(name, _FAULT, (replace(function, Support("script_environ"), "().get"),))
        case (
            ast.Subscript(value=table)
            | ast.Compare(comparators=[table])
            | ast.Call(func=ast.Attribute(value=table))
        ) if last_name(table) == "environ":
            return Change(name, _FAULT, (replace(table, Support("script_environ"), "()"),))
    return None


def _as_one_process(project: Project, module: Module) -> Iterator[Change]:
    for call in project.calls_in(module, _RANK_AND_SIZE):
        if ".is_distributed()" not in text(statement_of(call)):
            answer = replace(call, "((0, 1) if ", Support("is_distributed"), "() else ", call, ")")
            yield Change(call, _FAULT, (answer,))

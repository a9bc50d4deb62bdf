"""Broadcasts values that differ between processes: clocks, process ids and random names.

folder = f"runs/{time.time()}"
if time.time() - start > limit: break
"""

import ast
import re
from collections.abc import Iterator
from typing import Literal

from codemods.analysis.inference.classes import own_attribute
from codemods.analysis.inference.dataflow import reads
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    Def,
    ancestors,
    call_of,
    call_taking,
    enclosing,
    function_of,
    last_name,
    parent,
    statement_of,
    targets_of,
    within,
)
from codemods.rules.ddp.edits.changes import Change, is_support_call, passed_through
from codemods.rules.ddp.edits.seeds import is_seeding
from codemods.rules.ddp.scripts.logging_calls import LOGGING

_STOPWATCHES = words(
    """time.time time.time_ns time.perf_counter time.perf_counter_ns time.monotonic time.process_time
    timeit.default_timer"""
)
_STAMPS = words(
    """datetime.datetime.now datetime.datetime.utcnow datetime.datetime.today datetime.date.today
    time.strftime time.localtime time.gmtime time.ctime time.asctime uuid.uuid1 uuid.uuid4 os.getpid
    os.urandom secrets.token_hex secrets.token_urlsafe secrets.randbits secrets.randbelow socket.gethostname
    platform.node shortuuid.uuid wandb.util.generate_id coolname.generate_slug pandas.Timestamp.now"""
)
_ARITHMETIC = words("float round min max abs sum divmod timedelta total_seconds")
_FORMATTING = words("int str repr hex format join strftime localtime gmtime ctime asctime fromtimestamp")
_Stage = Literal["reading", "stamp", "duration"]
_MAX_STEPS = 200


def clock_changes(project: Project, module: Module) -> Iterator[Change]:
    for call in project.calls_in(module, _STOPWATCHES):
        yield from _follow(project, call, "reading")
    for call in project.calls_in(module, _STAMPS):
        if not _converts_a_time(call):
            yield from _follow(project, call, "stamp")


def _converts_a_time(call: ast.Call) -> bool:
    """Whether a call such as `strftime` is given its time, and so does not read the clock."""
    name = last_name(call.func)
    return name in ("strftime", "localtime", "gmtime", "ctime", "asctime") and len(call.args) > (
        name == "strftime"
    )


def _follow(project: Project, source: ast.Call, first: _Stage) -> list[Change]:
    """The changes for one such call: where its value becomes a name or a seed, or decides a branch.

    The value is a "reading" of a clock, a "duration" after a subtraction, and a "stamp" once it is text.
    """
    steps: list[tuple[ast.AST, _Stage]] = [(source, first)]
    escapes = False
    changes: list[Change] = []
    for node, stage in steps:
        outer, taker = parent(node), call_taking(node)
        following: list[ast.AST] = []
        if taker and is_support_call(project, taker) and last_name(taker.func).startswith("same"):
            continue
        if taker and is_seeding(project, taker) and isinstance(node, ast.expr):
            changes.append(passed_through(node, "same_seed", "this seed would differ between the ranks"))
        elif taker:
            name = last_name(taker.func)
            if name in _ARITHMETIC | _FORMATTING and not project.calls.targets(taker):
                following = [taker]
                stage = "stamp" if stage == "reading" and name in _FORMATTING else stage
            elif isinstance(node, ast.expr) and (parameters := project.calls.receivers(node, taker)):
                following = [use for parameter in parameters for use in reads(project, parameter)]
            else:
                escapes |= stage == "stamp" and name not in LOGGING
        elif isinstance(outer, ast.Compare):
            if _matters(outer) and not is_support_call(project, call_taking(outer)):
                changes.append(
                    passed_through(outer, "same", "the ranks' clocks could decide this differently")
                )
        elif isinstance(outer, ast.Return) and isinstance(function := function_of(outer), Def):
            following = [*project.calls.calls_of(function)] or [*project.attributes(function.name)]
            escapes |= stage == "stamp" and not following
        elif isinstance(outer, ast.Assign | ast.AnnAssign | ast.AugAssign) and isinstance(node, ast.expr):
            targets = [outer.target] if isinstance(outer, ast.AugAssign) else targets_of(node)
            following = [use for target in targets for use in reads(project, target)]
            escapes |= stage == "stamp" and not all(_has_known_reads(project, target) for target in targets)
        elif isinstance(outer, ast.Dict):
            escapes |= stage == "stamp"
        elif isinstance(outer, ast.expr) and getattr(outer, "test", None) is not node:
            following = [call_of(outer) or outer]
            stage = _stage_after(outer, stage)
        else:
            escapes |= stage == "stamp" and isinstance(outer, ast.arguments | ast.comprehension)
        if len(steps) < _MAX_STEPS:
            steps += [(after, stage) for after in following if (after, stage) not in steps]
    if escapes:
        place = enclosing(source, ast.JoinedStr) or source
        while isinstance(parent(place), ast.FormattedValue):
            place = enclosing(place, ast.JoinedStr) or place
        return [passed_through(place, "same", "this would differ between the ranks")]
    return changes


def _has_known_reads(project: Project, target: ast.expr) -> bool:
    """Whether `reads` finds every read of a variable. Other files can import a global one."""
    if name := own_attribute(target):
        return all(map(own_attribute, project.attributes(name)))
    if not isinstance(target, ast.Name):
        return False
    return function_of(target) is not None or len(project.mentioning(target.id)) == 1


def _stage_after(operation: ast.expr, stage: _Stage) -> _Stage:
    if isinstance(operation, ast.BinOp) and isinstance(operation.op, ast.Sub):
        return "duration"
    is_text = isinstance(operation, ast.FormattedValue) or isinstance(getattr(operation, "op", None), ast.Mod)
    return "stamp" if stage == "reading" and is_text else stage


def _matters(test: ast.Compare) -> bool:
    """Whether a decision can do more than choose how a message is worded, or whether it is printed."""
    if isinstance(test.ops[0], ast.Is | ast.IsNot) or enclosing(test, ast.JoinedStr):
        return False
    statement = statement_of(test)
    if not isinstance(statement, ast.If) or statement.test not in (test, *ancestors(test)):
        return not isinstance(parent(test), ast.IfExp)
    harmless = LOGGING | _ARITHMETIC | _FORMATTING | words("time perf_counter monotonic now item len sleep")
    if any(last_name(call.func) not in harmless for call in within(statement, ast.Call)):
        return True
    branches = "\n".join(map(ast.unparse, statement.body + statement.orelse))
    return bool(re.search(r"\b(break|continue|raise|True|False)\b|\breturn( [\w.]+)?$", branches, re.M))

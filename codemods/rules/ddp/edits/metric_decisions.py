"""Broadcasts rank 0's decisions about a metric, since GPU kernels may round it differently on each rank.

if val_loss < best: save_checkpoint()
scheduler.step(val_loss)
"""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import Module
from codemods.analysis.source.script_options import SETTINGS
from codemods.analysis.source.syntax import (
    argument,
    function_name,
    inside,
    last_name,
    start,
    statement_of,
    text,
)
from codemods.rules.ddp.edits.changes import Change, is_handled, passed_through

_FAULT = "rounding could make the ranks decide this differently"
_METRIC = re.compile(r"best|loss|acc(?!um)|metric|score|(?<![a-z])val(?!ue)", re.I)
_COUNTER = re.compile(
    r"(epoch|step|iter\w*|count\w*|patience|idx|freq|interval|every)s?\b|len\(|num_|size", re.I
)
_DETECTION = re.compile(r"score.*thresh")
_CONSEQUENCE = re.compile(r"save|checkpoint|stop|patience|is_?best|improve|\blr\b|exit\(", re.I)
_Ranking = ast.Lt | ast.LtE | ast.Gt | ast.GtE
_PLATEAU = "torch.optim.lr_scheduler.ReduceLROnPlateau"


def decision_changes(project: Project, module: Module) -> Iterator[Change]:
    rankings = (test for test in module.unordered(ast.Compare) if isinstance(test.ops[0], _Ranking))
    for test in sorted(rankings, key=start):
        if _is_decision(test) and not is_handled(project, test):
            yield passed_through(test, "same", _FAULT)
    for call in module.calls("step"):
        metric = argument(call, 0, "metrics")
        if metric and not _COUNTER.search(last_name(metric)) and not is_handled(project, metric):
            names = project.names(call.func)
            if f"{_PLATEAU}().step" in names or (not names and _is_metric(metric)):
                yield passed_through(metric, "same", _FAULT)


def _is_metric(node: ast.expr) -> bool:
    written = text(node)
    return bool(_METRIC.search(written)) and not _COUNTER.search(written)


def _is_fixed(node: ast.expr) -> bool:
    """Whether a value is a constant or an option, which no kernel computes."""
    if isinstance(node, ast.BinOp):
        return _is_fixed(node.left) and _is_fixed(node.right)
    if isinstance(node, ast.Attribute | ast.Subscript):
        return bool(SETTINGS.search(last_name(node.value))) and "best" not in text(node).lower()
    return isinstance(node, ast.Constant)


def _is_decision(test: ast.Compare) -> bool:
    if isinstance(test.comparators[0], ast.Constant) and type(test.comparators[0].value) is int:
        return False
    if all(map(_is_fixed, (test.left, *test.comparators))):
        return False
    if not _is_metric(test) or _DETECTION.search(text(test)) or function_name(test) == "forward":
        return False
    match statement_of(test):
        case ast.While(test=whole):
            return inside(test, whole)
        case ast.If(test=whole, body=body) as choice if inside(test, whole):
            code = ast.unparse(choice)
            counts_or_leaves = isinstance(body[-1], ast.Break) or ("best" in text(test) and "+= 1" in code)
            return bool(_CONSEQUENCE.search(code)) or counts_or_leaves
        case ast.Assign(targets=[target]):
            return bool(_CONSEQUENCE.search(last_name(target)) or "better" in last_name(target))
        case ast.Return():
            return bool(re.search("better|best|improve|stop", function_name(test)))
    return False

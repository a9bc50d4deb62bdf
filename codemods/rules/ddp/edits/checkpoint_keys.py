"""Keeps a checkpoint's keys when torchrun switches on a wrap that the script's arguments leave off.

if args.multi_gpu or ddp.is_distributed():
    net = ddp.unprefixed(ddp.parallelize(net), unless=args.multi_gpu)
"""

import ast
import re
from collections.abc import Collection

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import DATA_PARALLEL
from codemods.analysis.source.syntax import (
    Def,
    ancestors,
    argument,
    call_of,
    guards,
    inside,
    last_name,
    statement_of,
    string,
    targets_of,
)
from codemods.editing.edits import Code, Support, replace
from codemods.rules.ddp.edits.changes import Change
from codemods.rules.ddp.scripts.gpu_conditions import switch_of
from codemods.rules.ddp.scripts.reach import Reach
from codemods.rules.ddp.scripts.wrapper_references import convertible_references

_OPPOSITES: dict[type, ast.cmpop] = {ast.LtE: ast.Gt(), ast.Lt: ast.GtE(), ast.Eq: ast.NotEq()}
_RENAMES = re.compile(r"""["']module[."']|\[\w+:\]|\.(r?split|partition|removeprefix|replace|keys|items)\(""")
_UNWRAPS = re.compile(r"[\w)\]]\.module\b")
_SUITS_SEVERAL_GPUS = re.compile(
    r"\.(mean|sum)\(|\b(cat|stack|lr|bs)\b|gpu|cuda|device|batch|rate|workers|scatter|gather|collate|parallel",
    re.I,
)
_SAVES_OR_LOADS = re.compile(r"state|checkpoint|ckpt|prefix|\b(load|save)\(")


def unprefixed(wrapper: Code, asked: str) -> Code:
    return (Support("unprefixed"), "(", *wrapper, f", unless={asked})")


def key_change(call: ast.Call, asked: str) -> Change:
    fault = "this would add `module.` to the checkpoint's keys"
    return Change(call, fault, (replace(call, *unprefixed((call,), asked)),))


def has_keys(wrap: ast.Call) -> bool:
    """Whether a wrap can add `module.` to keys. Functional forms and `DataParallel(net)(x)` cannot."""
    return last_name(wrap.func) not in ("data_parallel", "replicate") and not call_of(wrap)


def can_keep_keys(project: Project, call: ast.Call) -> bool:
    """Whether `unprefixed` can go around a call. Not if the function stores or packs the wrapper."""
    values = project.infer(call)
    is_function = any(getattr(it.node, "name", "") != "__init__" for it in project.calls.targets(call))
    if not is_function or any(map(project.classes.is_wrapper, values)):
        return True
    code = "".join(ast.unparse(target.node) for target in project.calls.targets(call))
    return "DataParallel" not in code and "parallelize" not in code


def follows_the_wrap(choice: ast.If | ast.IfExp) -> bool:
    """Whether another test of the wrap's flag must be switched on too, as for `loss.mean()`.

    A test that chooses checkpoint keys stays as it is, since those follow the script's arguments.
    """
    code = _branches(choice)
    if _RENAMES.search(code) and not re.search("gpu|device", code, re.I):
        return False
    return bool(
        _UNWRAPS.search(code) or (_SUITS_SEVERAL_GPUS.search(code) and not _SAVES_OR_LOADS.search(code))
    )


def _branches(choice: ast.If | ast.IfExp) -> str:
    """The code of both branches. For `x = a if test else b` it includes `x`, which shows the purpose."""
    if isinstance(choice, ast.If):
        return "\n".join(map(ast.unparse, choice.body + choice.orelse))
    return "\n".join(map(ast.unparse, [*targets_of(choice), choice.body, choice.orelse]))


def infers_keys_from_wrapper(project: Project, reach: Reach) -> ast.expr | None:
    """A test for the wrapper that does more than unwrap it, and so may expect `module.` in the keys."""
    tests = [
        node
        for node in project.references_to(DATA_PARALLEL)
        if node not in project.fact(convertible_references)
    ]
    for module in reach.modules:
        tests += [call for call in module.calls("hasattr") if string(argument(call, 1)) == "module"]
    for test in (test for test in tests if test in reach):
        choices = (
            it for it in ancestors(test) if isinstance(it, ast.If | ast.IfExp) and inside(test, it.test)
        )
        if choice := next(choices, None):
            code = _branches(choice)
            if _RENAMES.search(code) or not _UNWRAPS.search(code):
                return test
        elif not isinstance(statement_of(test), ast.Assert | Def | ast.AnnAssign):
            return test
    return None


def as_asked(project: Project, wrap: ast.Call, overruled: Collection[ast.expr]) -> str:
    """The original condition of a wrap, for `unless=`. Empty if torchrun overrules no part of it."""

    def condition(test: ast.expr, holds: bool, is_required: bool) -> ast.expr | None:
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return condition(test.operand, not holds, is_required)
        if isinstance(test, ast.BoolOp):
            needs_all = isinstance(test.op, ast.And) == holds
            parts = [condition(value, holds, is_required and needs_all) for value in test.values]
            return _joined(ast.And() if needs_all else ast.Or(), parts)
        if not any(inside(node, test) for node in overruled):
            switch = switch_of(project, test)
            if is_required or (switch and switch.on == holds):
                return None
        return test if holds else _negated(test)

    whole = _joined(ast.And(), [condition(test, holds, True) for test, holds in reversed(guards(wrap))])
    is_overruled = any(inside(node, test) for node in overruled for test, _ in guards(wrap))
    return ast.unparse(whole) if whole and is_overruled else ""


def _negated(test: ast.expr) -> ast.expr:
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in _OPPOSITES:
        return ast.Compare(test.left, [_OPPOSITES[type(test.ops[0])]], test.comparators)
    return ast.UnaryOp(ast.Not(), test)


def _joined(operator: ast.boolop, parts: list[ast.expr | None]) -> ast.expr | None:
    """Joins conditions with `and` or `or`. None stands for one that is always true."""
    kept = [part for part in parts if part]
    if not kept or (isinstance(operator, ast.Or) and None in parts):
        return None
    return kept[0] if len(kept) == 1 else ast.BoolOp(operator, kept)

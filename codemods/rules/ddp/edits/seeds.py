"""Randomness that `setup()` does not share: generators that seed themselves, and the order of sets.

rng = np.random.default_rng()
classes = list(set(labels))
"""

import ast
from collections.abc import Iterator

from codemods.analysis.inference.dataflow import reads, sources
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.inference.values import NONE
from codemods.analysis.source.files import Module
from codemods.analysis.source.script_options import declarations, setting_name
from codemods.analysis.source.syntax import (
    argument,
    arguments,
    call_taking,
    conditions,
    is_constant,
    keyword,
    last_name,
    parent,
    targets_of,
)
from codemods.editing.edits import AddArgument, Support
from codemods.rules.ddp.edits.changes import Change, is_support_call, passed_through, routed

_FAULT = "each rank would pick a seed of its own here"
_SELF_SEEDING = words(
    """random.seed random.Random numpy.random.seed numpy.random.default_rng numpy.random.RandomState
    numpy.random.SeedSequence numpy.random.PCG64 numpy.random.MT19937"""
)
_IGNORE_ORDER = words("sorted len min max any all bool isinstance print issubset issuperset isdisjoint")
_KEEP_A_SET = words("union intersection difference symmetric_difference copy list tuple set")


def is_seeding(project: Project, call: ast.Call) -> bool:
    name = last_name(call.func)
    if name.startswith("manual_seed"):
        return True
    return any(known.endswith(name) for known in _SELF_SEEDING) and bool(
        project.names(call.func) & _SELF_SEEDING
    )


def seed_changes(project: Project, module: Module) -> Iterator[Change]:
    for call in project.calls_in(module, _SELF_SEEDING):
        if not arguments(call):
            yield Change(call, _FAULT, (AddArgument(call, (Support("fresh_seed"), "()")),))
        elif not is_support_call(project, seed := arguments(call)[0]) and _may_be_none(project, seed):
            yield passed_through(seed, "fresh_seed", _FAULT)
    for call in project.calls_in(module, words("torch.seed torch.random.seed")):
        yield routed(call, "once", _FAULT)


def _may_be_none(project: Project, seed: ast.expr, depth: int = 3) -> bool:
    name = setting_name(seed)
    if is_constant(seed, None) or not name:
        return is_constant(seed, None)
    if any(name in ast.unparse(test) for test, _ in conditions(seed)):
        return False
    if isinstance(seed, ast.Attribute) and any(sources(project, seed)):  # it assigns a seed itself
        return False
    if not isinstance(seed, ast.Name):
        defaults = [argument(call, None, "default") for call in declarations(project.modules, name)]
        if any(default is None or is_constant(default, None) for default in defaults):
            return True
    given = (source for source in sources(project, seed) if source and depth)
    return NONE in project.infer(seed) or any(_may_be_none(project, source, depth - 1) for source in given)


def hash_dependent(project: Project, module: Module) -> Iterator[ast.expr]:
    """The expressions that depend on string hashes, which Python seeds anew in each process."""
    yield from project.calls_in(module, words("hash"))
    made: list[ast.expr] = [it for it in module.calls("set", "frozenset") if isinstance(it.func, ast.Name)]
    made += [
        it for it in map(parent, module.calls("keys")) if isinstance(it, ast.BinOp) and _is_set_operator(it)
    ]
    for node in (*made, *module.nodes(ast.Set), *module.nodes(ast.SetComp)):
        if _order_shows(project, node):
            yield node


def _is_set_operator(operation: ast.BinOp) -> bool:
    return isinstance(operation.op, ast.BitAnd | ast.BitOr | ast.BitXor | ast.Sub)


def _order_shows(project: Project, made: ast.expr) -> bool:
    """Whether a set may be iterated in a way that depends on its order."""
    values = [made]
    for value in values:
        outer, taker = parent(value), call_taking(value)
        following: list[ast.expr] = []
        if targets := targets_of(value):
            if not all(isinstance(target, ast.Name | ast.Attribute) for target in targets):
                return True
            following = [use for target in targets for use in reads(project, target)]
            if not following:  # another file may read it
                return True
        elif taker and last_name(taker.func) in _KEEP_A_SET:
            following = [taker]
        elif taker:
            if last_name(taker.func) not in _IGNORE_ORDER or keyword(taker, "key"):  # ties keep their order
                return True
        elif isinstance(outer, ast.Attribute):
            if outer.attr in _KEEP_A_SET and isinstance(call := parent(outer), ast.Call):
                following = [call]
            elif outer.attr in ("pop", "index"):
                return True
        elif isinstance(outer, ast.BinOp):
            following = [outer]
        elif not isinstance(outer, ast.Compare | ast.If | ast.UnaryOp | ast.AugAssign | ast.FormattedValue):
            return True
        values += [node for node in following if node not in values]
    return False

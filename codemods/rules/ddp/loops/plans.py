"""The edits that let each rank load only its chunk of a loader's batches."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import start
from codemods.analysis.source.syntax import (
    function_of,
    is_load,
    last_name,
    parent,
    same,
    statement_of,
    targets_of,
    text,
)
from codemods.editing.edits import AddArgument, Edit, Insert, Support, replace
from codemods.rules.ddp.edits.changes import is_support_call
from codemods.rules.ddp.loops.batch_flow import BatchFlow, Uses, is_model, is_occasional, is_variable
from codemods.rules.ddp.loops.datasets import effect_of_loading, has_own_batches
from codemods.rules.ddp.loops.iteration import CannotShard, Iteration, iterations, receivers
from codemods.rules.ddp.scripts.entry_points import entry_points


@dataclass(frozen=True)
class Plan:
    edits: dict[ast.AST, tuple[Edit, ...]]
    """The edits for each node."""
    gathers_input: bool
    """Whether every rank still receives what the model is given."""


@dataclass(frozen=True)
class Reduction:
    """A model's outputs go to losses alone, and so can stay on their ranks."""

    losses: frozenset[ast.Call]
    edits: tuple[Edit, ...]


def reached_iterations(project: Project) -> dict[Iteration, set[str]]:
    """Each iteration over a loader, with the scripts that reach it."""
    found: dict[Iteration, set[str]] = {}
    entries = project.fact(entry_points)
    for module in dict.fromkeys(module for entry in entries for module in entry.reach.modules):
        for iteration in iterations(project, module):
            if scripts := {entry.script.path for entry in entries if iteration.loader in entry.reach}:
                found[iteration] = scripts
    return found


def plan(project: Project, iteration: Iteration) -> Plan:
    """The edits that shard a loop. Raises CannotShard if whole batches are needed, or are cheaper."""
    starts = receivers(project, iteration)
    uses = _uses(BatchFlow(project), starts)
    outputs = {call: _uses(BatchFlow(project, finds_losses=True), [call]) for call in uses.models}
    outputs = {call: it for call, it in outputs.items() if _can_stay_sharded(project, call, it)}
    if losses := [loss for it in outputs.values() for loss in it.losses]:
        uses = _uses(BatchFlow(project, losses), starts)
    inputs = {(function_of(node), text(node)) for node in _uses(BatchFlow(project), starts).path}
    needed = [it for it in uses.reads if not is_occasional(it)]
    whole = [it for it in needed if (function_of(it), text(it)) in inputs]
    if not uses.models:  # the input is most likely the first field
        whole = [
            it for it in needed if it in _uses(BatchFlow(project), list(map(_first_field, starts))).reads
        ]
    if not iteration.is_sharded:
        _check_loader(project, iteration)
        if early := [it for it in whole if it not in uses.moved]:
            first = min(early, key=start)
            raise CannotShard(first, f"`{text(first)}` is needed whole before it is on the GPU")
        if not (uses.models or whole):
            raise CannotShard(iteration.loader, "its batches reach no wrapped model")
    for more in outputs.values():
        uses |= more
    edits = dict(_edits(project, uses, set(outputs)))
    if not iteration.is_sharded:
        edits[iteration.loader] = (replace(iteration.loader, Support("shards"), "(", iteration.loader, ")"),)
    return Plan(edits, bool(whole))


def reduction(project: Project, call: ast.Call) -> Reduction | None:
    """The edits that keep a wrapped model's outputs on their ranks, if they go to losses alone."""
    try:
        outputs = _uses(BatchFlow(project, finds_losses=True), [call])
    except CannotShard:
        return None
    if not (is_model(project, call) and _can_stay_sharded(project, call, outputs)):
        return None
    edits = _edits(project, outputs | Uses(models=frozenset([call])), {call})
    return Reduction(outputs.losses, tuple(edit for _, own in edits for edit in own))


def output_edits(project: Project, call: ast.Call) -> dict[ast.AST, tuple[Edit, ...]]:
    """The gathers that the uses of `ddp.run_apart`'s result lack."""
    return dict(_edits(project, _uses(BatchFlow(project, finds_losses=True), [call]), {call}))


def _uses(flow: BatchFlow, starts: list[ast.expr]) -> Uses:
    found = Uses()
    for node in starts:
        found |= flow.of(node)
    return found


def _first_field(batch: ast.expr) -> ast.expr:
    return batch.elts[0] if isinstance(batch, ast.Tuple | ast.List) and batch.elts else batch


def _can_stay_sharded(project: Project, call: ast.Call, outputs: Uses) -> bool:
    """Whether a model's outputs are needed whole only now and then, or only as predicted classes."""
    if is_support_call(project, call):
        return last_name(call.func) == "run_apart"
    return bool(outputs.losses) and all(is_occasional(it) or "argmax" in text(it) for it in outputs.reads)


def _check_loader(project: Project, iteration: Iteration) -> None:
    made = [call for call in iteration.makers if last_name(call.func) == "DataLoader"]
    if iteration.makers and all(has_own_batches(project, call) for call in iteration.makers):
        raise CannotShard(iteration.loader, "its loader has a `collate_fn`, which may pad or mix the samples")
    if effect := effect_of_loading(project, made):
        raise CannotShard(iteration.loader, f"loading a sample {effect}, and a rank would load only its own")


def _edits(
    project: Project, uses: Uses, sharded: set[ast.Call]
) -> Iterator[tuple[ast.AST, tuple[Edit, ...]]]:
    for call in sorted(uses.models | uses.losses, key=start):
        if not is_support_call(project, call):
            helper = "loss" if call in uses.losses else "run_apart" if call in sharded else "run"
            yield call, (replace(call.func, Support(helper)), AddArgument(call, (text(call.func),), 0))
    for node in sorted(uses.path - uses.gathers, key=start):
        if isinstance(node, ast.Call) and is_variable(project, node):
            is_in_place = any(same(target, node.args[0]) for target in _targets(node))
            yield node, (replace(node, node.args[0], ".detach()" * is_in_place),)
    for node in sorted(uses.gathers, key=start):
        assert isinstance(node, ast.expr)
        yield node, (_gather(node),)


def _targets(value: ast.expr) -> list[ast.expr]:
    outer = parent(value)
    rows = targets_of(outer) if isinstance(outer, ast.Tuple) else []
    return [*targets_of(value), *(item for row in rows for item in getattr(row, "elts", []))]


def _gather(node: ast.expr) -> Edit:
    if not isinstance(node, ast.Name | ast.Subscript) or is_load(node):
        return replace(node, Support("gather"), "(", node, ")")
    code, statement = (f"{text(node)} = ", Support("gather"), f"({text(node)})"), statement_of(node)
    if isinstance(statement, ast.For):
        return Insert(statement.body[0], code)
    return Insert(statement, code, after=isinstance(statement, ast.Assign))


def shardable(project: Project) -> dict[Iteration, Plan | CannotShard]:
    """A plan for each loop of the scripts that this run converts, or of all with `--strategy sharded`."""
    options, found = project.options, dict[Iteration, Plan | CannotShard]()
    if not options.shard and not (options.shard_new and options.converted is not None):
        return found
    for iteration, scripts in project.fact(reached_iterations).items():
        if not iteration.is_sharded and (options.shard or scripts.isdisjoint(options.converted or ())):
            try:
                found[iteration] = plan(project, iteration)
            except CannotShard as refusal:
                found[iteration] = refusal
    return found

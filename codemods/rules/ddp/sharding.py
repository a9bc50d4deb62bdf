"""Gives each rank only its slice of a training batch, where the loss allows that."""

import ast
from collections.abc import Iterator
from itertools import count

from codemods.analysis import scopes
from codemods.analysis.project import Project
from codemods.analysis.syntax import (
    Loop,
    ancestors,
    function_of,
    module_of,
    statement_of,
    text,
)
from codemods.editing.edits import AddArgument, Edit, Insert, Support, fix, replace
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.ddp.loops.steps import Header, Step, Unfit, header_of, is_backward, step_of
from codemods.rules.ddp.partial_batch import sharded_loops
from codemods.rules.ddp.scripts.entry_points import entry_points


def _find(project: Project) -> Iterator[Diagnosis]:
    options = project.options
    if options.shard or (options.shard_new and options.converted is not None):
        done = {header.loop for header in project.fact(sharded_loops)}
        for place, scripts in _training_places(project).items():
            if place not in done and (options.shard or scripts.isdisjoint(options.converted or ())):
                yield _shard(project, place)


def _training_places(project: Project) -> dict[ast.AST, set[str]]:
    """The loop around each `backward()`, or else that call, with the converted scripts that reach it."""
    places: dict[ast.AST, set[str]] = {}
    for entry in (entry for entry in project.fact(entry_points) if entry.is_converted):
        for call in (call for module in entry.reach.modules for call in module.calls("backward")):
            if is_backward(call) and call in entry.reach:
                loops = (it for it in ancestors(call) if isinstance(it, Loop))
                place = next((it for it in loops if function_of(it) is function_of(call)), call)
                places.setdefault(place, set()).add(entry.script.path)
    return places


def _shard(project: Project, place: ast.AST) -> Diagnosis:
    try:
        if not isinstance(place, ast.For):
            raise Unfit(place, "its `backward()` does not stand in a `for` loop over a loader")
        header = header_of(project, place)
        step = step_of(project, header)
        if step.folded and not project.options.shard:
            raise Unfit(step.folded, f"`{text(step.folded)}` may hold several rows for each sample")
    except Unfit as unfit:
        line = getattr(unfit.node, "lineno", 0)
        where = f" (line {line})" if line != getattr(place, "lineno", 0) else ""
        return Diagnosis(place, f"This training step stays exact: {unfit.reason}{where}.")
    message = "This loop's loss is per sample, so each rank needs to load and compute only its own slice."
    if gathered := dict.fromkeys(f"`{text(node)}`" for node, how in step.reads.items() if how == "whole"):
        message += f" Where the loop reads {', '.join(gathered)} for other ends, they are gathered."
    return Diagnosis(place, message, fix(*_edits(header, step)))


def _edits(header: Header, step: Step) -> Iterator[Edit]:
    module = module_of(header.loop)
    names = ("shards" if number == 1 else f"shards{number}" for number in count(1))
    name = next(it for it in names if it not in module.names and not scopes.bindings_by_scope(module, it))
    made = (f"{name} = ", Support("Shards"), f"({text(header.loader)}, {text(step.model_call.func)})")
    yield Insert(statement_of(header.loader), made)
    yield replace(header.loader, name)
    for call, method in ((step.model_call, "run"), *((loss, "loss") for loss in step.losses)):
        yield replace(call.func, f"{name}.{method}")
        yield AddArgument(call, (text(call.func),), 0)
    yield from (replace(node, f"{name}.{method}(", node, ")") for node, method in step.reads.items())


RULE = Rule(
    name="sharded-step",
    group="ddp",
    title="Train each rank on its own slice of a batch",
    finds="""
        The training loops of converted scripts, in the run that converts them and under `--strategy sharded`.
    """,
    why="""
        Where the loss is a mean or a sum over the samples, no rank needs the others' inputs or outputs. Each
        loads its own slice of the original batch and runs it as DistributedDataParallel does. The loss is
        weighted, so its value and its gradients stay those of the whole batch. Random augmentations are
        drawn apart on each rank, so they are not the very ones that the original drew.
    """,
    error="",
    remedy="""
        The fix loops over `ddp.Shards`, and passes the model and the loss through it. Whatever else the loop
        reads of the batch or the outputs is gathered, so metrics stay the same. A loop that does not qualify
        stays exact, and the finding gives the reason. See [when to shard](../sharding.md).
    """,
    example=Example(
        before="""
            import torch
            import ddp_support as ddp
            ddp.setup()

            model = ddp.parallelize(torch.nn.Linear(4, 2).cuda())
            criterion = torch.nn.CrossEntropyLoss()
            loader = torch.utils.data.DataLoader([(torch.ones(4), 1)] * 256, batch_size=64)
            for inputs, labels in loader:
                loss = criterion(model(inputs), labels.cuda())
                loss.backward()
                print(loss.item(), len(labels))
        """,
        after="""
            import torch
            import ddp_support as ddp
            ddp.setup()

            model = ddp.parallelize(torch.nn.Linear(4, 2).cuda())
            criterion = torch.nn.CrossEntropyLoss()
            loader = torch.utils.data.DataLoader([(torch.ones(4), 1)] * 256, batch_size=64)
            shards = ddp.Shards(loader, model)
            for inputs, labels in shards:
                loss = shards.loss(criterion, shards.run(model, inputs), labels.cuda())
                loss.backward()
                print(loss.item(), len(shards.sized(labels)))
        """,
        path="train.py",
    ),
    find=_find,
)

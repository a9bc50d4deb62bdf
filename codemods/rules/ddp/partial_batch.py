"""Code that was added to a sharded loop, and takes one rank's rows for a tensor."""

import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.source.syntax import text
from codemods.editing.edits import Edit, fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.ddp.loops.iteration import CannotShard, iterations
from codemods.rules.ddp.loops.plans import output_edits, plan


def _find(project: Project) -> Iterator[Diagnosis]:
    edits: dict[ast.AST, tuple[Edit, ...]] = {}
    for module in project.mentioning("shards"):
        for iteration in iterations(project, module) if module.calls("shards") else ():
            try:
                edits |= plan(project, iteration).edits if iteration.is_sharded else {}
            except CannotShard as refusal:
                yield _without_a_fix(refusal)
    for call in project.calls_to("ddp_support.run_apart"):
        try:
            edits |= output_edits(project, call)
        except CannotShard as refusal:
            yield _without_a_fix(refusal)
    for node, own in edits.items():
        yield Diagnosis(node, f"In this sharded loop `{text(node)}` has only one rank's rows.", fix(*own))


def _without_a_fix(refusal: CannotShard) -> Diagnosis:
    remedy = "Pass it through `ddp.gather` first, or loop over the loader itself."
    return Diagnosis(refusal.node, f"In this sharded loop {refusal.reason}. {remedy}")


RULE = Rule(
    name="partial-batch",
    group="ddp",
    title="Read the whole batch in a sharded loop",
    finds="""
        In a loop over `ddp.shards`, uses of the batch, or of outputs from `ddp.run_apart`, that need the rows
        of all ranks and do not pass through `ddp.gather`.
    """,
    why="""
        There these variables hold one rank's rows, in an object that is not a tensor. Its methods and torch's
        functions gather the other rows when they need them, but other code may fail on it.
    """,
    error="",
    remedy="""
        The fix reads the value through `ddp.gather`, or calls a wrapped model through `ddp.run`.
    """,
    example=Example(
        before="""
            import torch
            import ddp_support as ddp

            def train(model, criterion, loader):
                for inputs, labels in ddp.shards(loader):
                    criterion(ddp.run(model, inputs), ddp.gather(labels)).backward()
                    print(torch.is_tensor(inputs), len(labels))
        """,
        after="""
            import torch
            import ddp_support as ddp

            def train(model, criterion, loader):
                for inputs, labels in ddp.shards(loader):
                    criterion(ddp.run(model, inputs), ddp.gather(labels)).backward()
                    print(torch.is_tensor(ddp.gather(inputs)), len(labels))
        """,
    ),
    find=_find,
)

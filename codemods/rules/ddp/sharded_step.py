"""Lets each rank load only its chunk of a batch."""

from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.source.syntax import module_of
from codemods.editing.edits import fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.ddp.edits.changes import has_earlier_support
from codemods.rules.ddp.loops.iteration import CannotShard
from codemods.rules.ddp.loops.plans import reached_iterations, shardable
from codemods.rules.ddp.scripts.entry_points import entry_points


def _find(project: Project) -> Iterator[Diagnosis]:
    if not (plans := project.fact(shardable)) or project.fact(has_earlier_support):
        return
    converted = {entry.script.path for entry in project.fact(entry_points) if entry.is_converted}
    for iteration, plan in plans.items():
        loader = iteration.loader
        if converted.isdisjoint(project.fact(reached_iterations)[iteration]):
            continue
        if isinstance(plan, CannotShard):
            place = f"{module_of(plan.node).path}:{getattr(plan.node, 'lineno', 0)}"
            where = "" if plan.node is loader else f" ({place})"
            yield Diagnosis(loader, f"This loop keeps whole batches: {plan.reason}{where}.")
        else:
            message = "Each rank needs to load only its chunk of these batches."
            message += " The input is then gathered on the GPUs." * plan.gathers_input
            yield Diagnosis(loader, message, fix(*(edit for edits in plan.edits.values() for edit in edits)))


RULE = Rule(
    name="sharded-step",
    group="ddp",
    title="Load only each rank's chunk of a batch",
    finds="""
        Where a converted script takes batches from a loader, for training or evaluation. It runs when the
        script is converted, and under `--strategy sharded`.
    """,
    why="""
        A rank's model sees one chunk of each batch, so the rank need not load or hold the rest. Whatever else
        reads the batch gets the rows of all ranks, so the loss, the metrics and every decision stay those of
        the whole batch. Each rank's workers draw their own random augmentations, which differ from the
        original's.
    """,
    error="",
    remedy="""
        The fix loops over `ddp.shards`, calls the model through `ddp.run` and reads the rest through
        `ddp.gather`. Where the outputs go to one of torch's losses alone, that loss is reduced and they are
        not gathered. A loop that needs whole batches keeps them, and the finding gives the reason. See
        [sharding](../sharding.md).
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
                inputs, labels = inputs.cuda(), labels.cuda()
                outputs = model(inputs)
                criterion(outputs, labels).backward()
                print(outputs.max(1)[1].eq(labels).sum().item() / len(inputs))
        """,
        after="""
            import torch
            import ddp_support as ddp
            ddp.setup()

            model = ddp.parallelize(torch.nn.Linear(4, 2).cuda())
            criterion = torch.nn.CrossEntropyLoss()
            loader = torch.utils.data.DataLoader([(torch.ones(4), 1)] * 256, batch_size=64)
            for inputs, labels in ddp.shards(loader):
                inputs, labels = inputs.cuda(), ddp.gather(labels.cuda())
                outputs = ddp.run(model, inputs)
                criterion(outputs, labels).backward()
                print(outputs.max(1)[1].eq(labels).sum().item() / len(inputs))
        """,
        path="train.py",
    ),
    find=_find,
)

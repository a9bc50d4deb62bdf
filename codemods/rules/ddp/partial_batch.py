"""Code that was added to a sharded loop, and takes one rank's samples for the whole batch."""

import ast
from collections.abc import Iterator
from contextlib import suppress

from codemods.analysis import scopes
from codemods.analysis.project import Project
from codemods.analysis.syntax import arguments, assigned_value, call_taking, last_name, text, within
from codemods.editing.edits import fix, replace
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.ddp.loops.rows import Rows
from codemods.rules.ddp.loops.steps import Header, Unfit, header_of, reads_of


def sharded_loops(project: Project) -> list[Header]:
    calls, found = set(project.calls_to("ddp_support.Shards")), []
    for loop in (loop for module in project.mentioning("Shards") for loop in module.nodes(ast.For)):
        with suppress(Unfit):
            header = header_of(project, loop)
            bindings = scopes.bindings(header.loader) if isinstance(header.loader, ast.Name) else []
            if calls.intersection(map(assigned_value, bindings)):
                found.append(header)
    return found


def _find(project: Project) -> Iterator[Diagnosis]:
    for header in project.fact(sharded_loops):
        yield from _stray_reads(project, header, text(header.loader))


def _stray_reads(project: Project, header: Header, name: str) -> Iterator[Diagnosis]:
    def method_of(call: ast.Call | None) -> str:
        return last_name(call.func) if call and text(call.func).startswith(f"{name}.") else ""

    calls = [call for call in within(header.loop, ast.Call) if method_of(call) in ("run", "loss")]
    rows = Rows(project, header.loop, header.batch)
    rows.model_call = next((call for call in calls if method_of(call) == "run"), None)
    rows.is_sharded_already = True
    rows.keep_up_to(calls[-1] if calls else header.loop.body[0])
    rows.understand(*(part for call in calls for part in arguments(call)))
    try:
        reads = reads_of(rows, header.loop)
    except Unfit as unfit:
        remedy = f"Assign `{name}.whole(...)` to a new variable in the loop, and use that."
        yield Diagnosis(unfit.node, f"In this sharded loop {unfit.reason}. {remedy}")
        return
    for node, method in reads.items():
        if method_of(call_taking(node)) not in ("whole", "sized"):
            message = f"In this sharded loop `{text(node)}` holds only one rank's samples."
            # A change to the gathered copy would not reach the model or the loss.
            is_late = not calls or node.lineno > calls[-1].lineno or method == "sized"
            edit = replace(node, f"{name}.{method}(", node, ")")
            yield Diagnosis(node, message, fix(edit) if is_late else None)


RULE = Rule(
    name="partial-batch",
    group="ddp",
    title="Read the whole batch in a sharded loop",
    finds="""
        In a loop over `ddp.Shards`, reads of the batch or of the model's outputs that pass through none of
        its methods.
    """,
    why="""
        There these variables hold one rank's samples. A metric made from them covers a part of the batch,
        and a decision made from them can differ between the ranks.
    """,
    error="",
    remedy="""
        The fix reads the value through `whole`, which gathers it, or through `sized` if only its shape is
        read. In front of the loss there is no fix, since the code may be meant to change the samples. If it
        treats each sample by itself, add `# migrate-ddp: ignore[partial-batch]`. Otherwise loop over the
        loader itself again, which is the exact strategy.
    """,
    example=Example(
        before="""
            import ddp_support as ddp

            def train(model, criterion, loader):
                shards = ddp.Shards(loader, model)
                for inputs, labels in shards:
                    outputs = shards.run(model, inputs)
                    shards.loss(criterion, outputs, labels).backward()
                    print(outputs.std(), len(labels))
        """,
        after="""
            import ddp_support as ddp

            def train(model, criterion, loader):
                shards = ddp.Shards(loader, model)
                for inputs, labels in shards:
                    outputs = shards.run(model, inputs)
                    shards.loss(criterion, outputs, labels).backward()
                    print(shards.whole(outputs).std(), len(shards.sized(labels)))
        """,
    ),
    find=_find,
)

"""Converts each training script that never used DataParallel, whole or not at all."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.source.syntax import module_of, text
from codemods.editing.edits import fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.ddp.data_parallel import convert_all
from codemods.rules.ddp.edits.distribute import insertions
from codemods.rules.ddp.edits.fallback import reasons_in
from codemods.rules.ddp.scripts.dead_code import is_dead
from codemods.rules.ddp.scripts.entry_points import EntryPoint, entry_points, own_processes, scripts_running
from codemods.rules.ddp.scripts.trained_models import trained
from codemods.rules.ddp.scripts.wrapper_references import wrapper_references

_WAY_OUT = "To convert the script regardless, end this line with `# migrate-ddp: ignore[single-gpu]`."
_BY_HAND = "Import `ddp_support` in the script, call its `distribute(model)`, and run this again."


def _find(project: Project) -> Iterator[Diagnosis]:
    known = project.fact(entry_points)
    converted = [it for it in known if it.is_for_one_gpu and (it.is_converted or it.trains)]
    yield from (it for entry in converted for it in _convert(project, entry, [], []))
    if not project.options.single_gpu:
        if not known and not project.fact(wrapper_references):
            yield from _mention(project)
        return
    models = [it for it in project.fact(trained) if not _is_silenced(it)]
    entries = [it for it in scripts_running(project, models) if all(it.script is not e.script for e in known)]
    entries = [it for it in entries if it.trains]
    others = [it for it in known if not it.is_for_one_gpu]
    others += [it for it in entries if _starts_ranks(project, it)]
    for entry in entries:
        if call := _starts_ranks(project, entry):
            message = f"{entry.script.path} is left as it is: it has a distributed path of its own."
            yield Diagnosis(call, message, is_note=True)
        else:
            yield from _convert(project, replace(entry, is_for_one_gpu=True), entry.wraps, others)
    yield from _without_a_model(project, [*known, *entries])


def _starts_ranks(project: Project, entry: EntryPoint) -> ast.Call | None:
    calls = (call for module in entry.reach.modules for call in own_processes(project, module))
    return next((it for it in calls if it in entry.reach and not is_dead(project, entry.reach, it)), None)


def _is_silenced(node: ast.AST) -> bool:
    return RULE.is_silenced(module_of(node).line(getattr(node, "lineno", 1)))


def _mention(project: Project) -> Iterator[Diagnosis]:
    if any(project.attributes("backward")) and not any(own_processes(project, it) for it in project.modules):
        for model in [it for it in project.fact(trained) if not _is_silenced(it)][:1]:
            message = (
                f"`{text(model)}` is trained on one GPU, without DataParallel. --single-gpu converts that."
            )
            yield Diagnosis(model, message, is_note=True)


def _without_a_model(project: Project, entries: list[EntryPoint]) -> Iterator[Diagnosis]:
    steps: list[ast.expr] = [
        it for module in project.modules for it in module.calls("backward") if not it.args
    ]
    for entry in scripts_running(project, steps):
        is_left = not (
            _starts_ranks(project, entry) or any(it in entry.reach for it in project.fact(trained))
        )
        if is_left and all(entry.script is not it.script for it in entries):
            message = (
                f"{entry.script.path} stays on one GPU: no model was found whose `parameters()` go to an "
                f"optimizer. {_BY_HAND}"
            )
            yield Diagnosis(entry.wraps[0], message, is_note=bool(entries))


def _obstacles(
    project: Project, entry: EntryPoint, others: list[EntryPoint]
) -> Iterator[tuple[ast.AST, str]]:
    for module in entry.reach.modules:
        for node, reason in reasons_in(project, module):
            if node in entry.reach and not is_dead(project, entry.reach, node):
                yield node, f"{reason}, which DistributedDataParallel cannot serve. {_WAY_OUT}"
    for other in others:
        shared = (model for model in entry.wraps if model in other.reach)
        reason = f"{other.script.path} runs this code too, on several GPUs. {_BY_HAND}"
        yield from ((it, reason) for it in shared)


def _convert(
    project: Project, entry: EntryPoint, models: list[ast.expr], others: list[EntryPoint]
) -> Iterator[Diagnosis]:
    path = entry.script.path
    outcome = "is not safe under torchrun" if entry.is_converted else "stays on one GPU"
    obstacles = {
        reason: node for node, reason in _obstacles(project, entry, others) if not _is_silenced(node)
    }
    yield from (Diagnosis(node, f"{path} {outcome}: {it}") for it, node in obstacles.items())
    found = list(convert_all(project, [entry]))
    if entry.is_converted and not models:
        yield from found
        return
    for it in (it for it in found if not it.fix):
        yield replace(it, message=it.message.replace("keeps DataParallel", outcome))
    conversion = next((it.fix for it in found if it.fix), None)
    if obstacles or not conversion:
        return
    whole = fix(*conversion.edits, *insertions(models))
    message = f"{path} trains this on one GPU. The fix lets torchrun start it with one process per GPU."
    yield Diagnosis(entry.wraps[0], message, whole)
    for call in (
        it for module in entry.reach.modules for it in project.calls_in(module, words("torch.compile"))
    ):
        yield Diagnosis(call, "Under torchrun the model that is split runs uncompiled.", is_note=True)


RULE = Rule(
    name="single-gpu",
    group="ddp",
    title="Train a script for one GPU on several",
    finds="""
        With `--single-gpu`, scripts that train a model and never use DataParallel. Without it, a note says
        that the option would apply. In a script that is converted already, it finds code added since that is
        not safe on several ranks.
    """,
    why="""
        Under torchrun the ranks share each batch, and compute what one GPU did. The model stays the same
        object, with the same keys. BatchNorm is synchronised, and a loss or anything else that needs the
        whole batch gets it. Files and output are written once. Plain `python` still uses one GPU.
    """,
    error="",
    remedy="""
        The fix calls `distribute(model)` above the optimizer, and makes the other edits of
        [data-parallel](data-parallel.md). See [scripts for one GPU](../single-gpu.md).

        A script is converted whole or not at all. Where something in it is not safe, the finding names the
        line. `# migrate-ddp: ignore[single-gpu]` on the line that takes a model's parameters leaves that
        model alone.
    """,
    example=Example(
        before="""
            import torch
            import ddp_support as ddp

            model = torch.nn.Linear(4, 2).cuda()
            ddp.distribute(model)
            model(torch.ones(8, 4).cuda()).sum().backward()
            torch.save(model.state_dict(), "model.pt")
        """,
        after="""
            import torch
            import ddp_support as ddp

            ddp.setup()

            model = torch.nn.Linear(4, 2).cuda()
            ddp.distribute(model)
            model(torch.ones(8, 4).cuda()).sum().backward()
            ddp.save(model.state_dict(), "model.pt")
        """,
        path="train.py",
    ),
    find=_find,
)

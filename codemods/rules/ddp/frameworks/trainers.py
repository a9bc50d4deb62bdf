"""Hugging Face's Trainer, which wraps in DataParallel or DistributedDataParallel by itself."""

import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import module_of
from codemods.rules.base import Diagnosis
from codemods.rules.ddp.scripts.entry_points import EntryPoint, scripts
from codemods.rules.ddp.scripts.reach import Reach, UsageGraph

TRAINER_ADVICE = (
    "Start it with `torchrun --nproc-per-node N {script} ARGS`, and it uses DistributedDataParallel. "
    "Keep `per_device_train_batch_size`: a step still has N times as many samples. A loss that compares the "
    "samples of a batch outside the model then sees one GPU's share, and the script's own writes and prints "
    "happen on every rank."
)


def trainer_calls(project: Project, module: Module) -> list[ast.Call]:
    """Where a file makes a Trainer, or one of its subclasses."""
    if "Trainer" not in module.text or not project.fact(_uses_transformers):
        return []
    names = sorted(name for name in module.identifiers if name.endswith("Trainer"))
    return [call for call in module.calls(*names) if _is_trainer(project, call.func)]


def _uses_transformers(project: Project) -> bool:
    return any("transformers" in module.text or "trl" in module.text for module in project.modules)


def _is_trainer(project: Project, node: ast.expr) -> bool:
    names = project.names(node).union(*map(project.classes.external_bases, project.classes.named_by(node)))
    return any(name.startswith(("transformers.", "trl.")) and name.endswith("Trainer") for name in names)


def trainer_notes(project: Project, entries: list[EntryPoint]) -> Iterator[Diagnosis]:
    """Tells how to start the scripts whose only DataParallel is the Trainer's."""
    calls = [call for module in project.modules for call in trainer_calls(project, module)]
    for script, commands in scripts(project, set(map(module_of, calls))) if calls else ():
        if not any(entry.script is script for entry in entries):
            reach = Reach(project.fact(UsageGraph), script, commands)
            start = f"{script.path} needs no conversion: under `python` its Trainer uses DataParallel. "
            message = start + TRAINER_ADVICE.format(script=script.path)
            yield from [Diagnosis(call, message, is_note=True) for call in calls if call in reach][:1]

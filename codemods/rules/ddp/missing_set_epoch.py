"""A shuffling DistributedSampler whose `set_epoch` is never called."""

import ast
from collections.abc import Iterator
from functools import partial

from codemods.analysis.inference.dataflow import follow, next_reads
from codemods.analysis.inference.project import Project
from codemods.analysis.source.syntax import (
    ancestors,
    argument,
    call_taking,
    function_of,
    is_constant,
    last_name,
    location,
    module_of,
    parent,
    text,
)
from codemods.rules.base import Diagnosis, Example, Rule

_KEEP_THE_ORDER = ("DataLoader", "BatchSampler", "enumerate", "tqdm", "iter", "zip")


def find(project: Project) -> Iterator[Diagnosis]:
    for sampler in project.calls_to("torch.utils.data.DistributedSampler"):
        shuffle, seed = argument(sampler, 3, "shuffle"), argument(sampler, 4, "seed")
        if (
            is_constant(shuffle, False)
            or (seed and "epoch" in text(seed))
            or _may_set_epoch(project, sampler)
        ):
            continue
        loops = (parent(use) for use in follow([sampler], partial(_onward, project)))
        for loop in loops:
            if isinstance(loop, ast.For) and _trains(project, loop) and _repeats(project, loop):
                yield Diagnosis(
                    sampler,
                    f"nothing calls this sampler's `set_epoch`, so the loop at {location(loop)} has the same "
                    "batches in every epoch; call `set_epoch(epoch)` before that loop",
                )
                break


def _onward(project: Project, node: ast.expr) -> list[ast.expr]:
    call = call_taking(node)
    return [*next_reads(project, node), *([call] if call and last_name(call.func) in _KEEP_THE_ORDER else [])]


def _may_set_epoch(project: Project, sampler: ast.Call) -> bool:
    """Whether `set_epoch` is called in a file that the sampler or its loader reaches, or in its imports."""
    reached = {module_of(use) for use in follow([sampler], partial(_onward, project))}
    paths = {path for module in reached for path in (module.path, *project.imported_by(module))}
    return any(
        module.path in paths and module.calls("set_epoch") for module in project.mentioning("set_epoch")
    )


def _is_in_loop(node: ast.AST) -> bool:
    return any(isinstance(outer, ast.For | ast.While) for outer in ancestors(node))


def _repeats(project: Project, loop: ast.For) -> bool:
    return _is_in_loop(loop) or any(map(_is_in_loop, project.calls.calls_of(function_of(loop))))


def _trains(project: Project, loop: ast.For) -> bool:
    return any(last_name(call.func) == "backward" for call in project.calls.made_in(loop))


RULE = Rule(
    name="missing-set-epoch",
    group="ddp",
    title="Tell DistributedSampler the epoch",
    finds="""A shuffling `DistributedSampler` that feeds a training loop for several epochs, where nothing
        calls `set_epoch`.""",
    why="""The sampler seeds its shuffle with the epoch, which stays 0. Every epoch then has the same batches
        in the same order. Nothing fails, but the model trains worse.""",
    error="",
    remedy="""There is no automatic fix, since it changes the training. Call `sampler.set_epoch(epoch)` at the
        start of each epoch.""",
    example=Example(
        """
        from torch.utils.data import DataLoader, DistributedSampler

        def train(model, dataset):
            loader = DataLoader(dataset, sampler=DistributedSampler(dataset))
            for epoch in range(10):
                for batch in loader:
                    model(batch).backward()
        """
    ),
    find=find,
)

"""Generator objects that the replicas shared, and the RNG states of all GPUs.

torch.randn(4, generator=self.generator)    # in forward
torch.cuda.get_rng_state_all()
"""

import ast
from collections.abc import Iterator

from codemods.analysis.inference.dataflow import follow, holder_reads
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    argument,
    call_of,
    call_taking,
    function_of,
    last_name,
    parent,
    same,
    text,
    within,
)
from codemods.rules.ddp.edits.changes import Change, Obstacle, renamed

_GENERATORS = words("random.Random numpy.random.default_rng numpy.random.RandomState torch.Generator")
_GPU_STATES = frozenset(
    f"torch.cuda.{verb}_rng_state{which}" for verb in ("get", "set") for which in ("", "_all")
)


def gpu_state_changes(project: Project, module: Module) -> Iterator[Change]:
    for call in project.calls_in(module, _GPU_STATES):
        if (name := last_name(call.func)).endswith("_all") or counts_gpus(gpu_of_state(call)):
            yield renamed(call.func, name, "this would use the RNG state of GPUs that are not the rank's own")


def generator_draws(project: Project) -> list[tuple[ast.Call, ast.expr]]:
    """Each draw from a generator object that is not seeded just before it, with that generator."""

    def onward(use: ast.expr) -> list[ast.expr]:
        choice = [outer] if isinstance(outer := parent(use), ast.BoolOp | ast.IfExp) else []
        return [*choice, *holder_reads(project, use)]

    found = []
    for maker in project.calls_to(*_GENERATORS):
        seeded = call_of(parent(maker)) if last_name(parent(maker)) == "manual_seed" else None
        for use in () if runs_on_replica(project, maker) else follow([seeded or maker], onward):
            taker, outer = call_taking(use), parent(use)
            draw = taker if getattr(outer, "arg", "") == "generator" else call_of(outer)
            if draw and not _is_seeded_before(draw, use):
                found.append((draw, use))
    return found


def repeated_draws(project: Project) -> Iterator[Obstacle]:
    """Draws from a generator object in `forward`. Each rank has a copy of it, in the same state."""
    for draw, generator in project.fact(generator_draws):
        if runs_on_replica(project, draw):
            reason = f"every rank would draw the same numbers from `{text(generator)}` for its chunk"
            yield Obstacle(draw, reason, "Draw from torch's or NumPy's global generator.")


def _is_seeded_before(draw: ast.Call, source: ast.expr) -> bool:
    calls = (call.func for call in within(function_of(draw) or draw, ast.Call))
    return any(isinstance(f, ast.Attribute) and "seed" in f.attr and same(f.value, source) for f in calls)


def gpu_of_state(call: ast.Call) -> ast.expr | None:
    return argument(call, int(last_name(call.func) == "set_rng_state"), "device")


def counts_gpus(device: ast.expr | None) -> bool:
    """Whether a device is the variable of a loop over GPUs, and not the one that the program runs on."""
    bindings = scopes.bindings(device)
    loops = (parent(parent(b)) if isinstance(parent(b), ast.Tuple) else parent(b) for b in bindings)
    return any(last_name(getattr(getattr(o, "iter", o), "func", o)) in ("range", "enumerate") for o in loops)

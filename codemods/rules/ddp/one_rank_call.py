"""A DistributedDataParallel wrapper that only one rank calls."""

import ast
from collections.abc import Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Instance, Made
from codemods.analysis.pytorch.gradients import is_without_gradients
from codemods.analysis.source.syntax import (
    argument,
    call_of,
    call_taking,
    conditions,
    function_of,
    inside,
    is_constant,
    last_name,
    location,
    module_of,
    own_nodes,
    start,
    statement_of,
    text,
    within,
)
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.ddp.handwritten import wrappers
from codemods.rules.ddp.handwritten.ranks import one_rank_test

_COLLECTIVES = ("barrier", "all_reduce", "all_gather", "broadcast")


def find(project: Project) -> Iterator[Diagnosis]:
    found: dict[ast.Call, Diagnosis] = {}
    for wrap in project.fact(wrappers.ddp_wraps):
        uses = wrappers.uses(project, [wrap])
        for call in filter(None, map(call_of, uses)):
            for place, is_evaluation in _places(project, call, uses).items():
                if (test := one_rank_test(place)) and _waits(project, wrap, call, test, is_evaluation):
                    where = "" if place is call else f" at {location(call)}"
                    message = (
                        f"under `{text(test)}` one rank calls the wrapper{where}, which can wait for the "
                        "others for ever; use the model inside it, `.module`, or run this on every rank"
                    )
                    found.setdefault(place, Diagnosis(place, message))
    yield from found.values()


def _places(project: Project, call: ast.Call, uses: list[ast.expr]) -> dict[ast.Call, bool]:
    """A call of the wrapper and those that lead to it, each with whether gradients are off on the way."""
    queue, found = [call], {call: is_without_gradients(call)}
    pass_it = set(map(call_taking, uses))
    for inner in queue:
        callers = project.calls.calls_of(function_of(inner))
        # Where the wrapper comes as an argument, another caller may pass the bare model.
        for caller in [it for it in callers if it in pass_it] or callers:
            if caller not in found:
                found[caller] = found[inner] or is_without_gradients(caller)
                queue.append(caller)
    return found


def _waits(project: Project, wrap: ast.Call, call: ast.Call, test: ast.expr, is_evaluation: bool) -> bool:
    """Whether a call on one rank can hang.

    With `backward` it always can. Otherwise it only broadcasts buffers, and under `no_grad` only in its
    first call. The other ranks' next step matches that broadcast, unless another collective comes first
    or there is no next step.
    """
    function, branch = function_of(call), statement_of(test)
    scope = branch if inside(call, branch) else function
    calls = within(scope, ast.Call) if scope else []
    if not is_evaluation and any(last_name(it.func) == "backward" for it in calls):
        return True
    if (has_buffers := _has_buffers(project, wrap)) is False:
        return False
    owner = function_of(test)
    later = own_nodes(owner, ast.Call) if owner else module_of(test).calls(*_COLLECTIVES)
    has_collective = any(last_name(it.func) in _COLLECTIVES and start(it) > start(test) for it in later)
    is_periodic = any(isinstance(it.op, ast.Mod) for it in within(test, ast.BinOp))
    return has_collective or not is_evaluation or bool(has_buffers and not is_periodic)


def _has_buffers(project: Project, wrap: ast.Call) -> bool | None:
    """Whether the wrapper broadcasts buffers. None if that is not known."""
    if is_constant(argument(wrap, 4, "broadcast_buffers"), False):
        return False
    model = argument(wrap, 0, "module")
    values = project.infer(model) if model else frozenset()
    makers = [it.call for it in values if isinstance(it, Instance | Made) and it.call]
    calls = [call for maker in makers for call in project.calls.made_in(maker)]
    named = [(call, name) for call in calls for name in (last_name(call.func), *project.names(call.func))]
    adding = [call for call, name in named if "BatchNorm" in name or name == "register_buffer"]
    if any(not conditions(call) or "BatchNorm" in last_name(call.func) for call in adding):
        return True
    is_foreign = any(torch_api.is_layer(name) and not name.startswith("torch.nn.") for _, name in named)
    is_own = all(
        isinstance(it, Instance) or (isinstance(it, Made) and torch_api.is_layer(it.name)) for it in values
    )
    return None if adding or is_foreign or not is_own else False


RULE = Rule(
    name="one-rank-call",
    group="ddp",
    title="Call a DDP wrapper on every rank",
    finds="""A `DistributedDataParallel` wrapper that is called under `if rank == 0` or its like, directly or
        in a function, as for a validation or a sample. An evaluation is left alone if the wrapper has no
        buffers to broadcast. Unless a collective follows, so is one without gradients that runs every few
        steps, or whose model is not known to have buffers.""",
    why="""The wrapper broadcasts buffers in `forward`, and reduces gradients in `backward`. The other ranks
        never join that collective, so the job hangs, or pairs it with another one.""",
    error="Watchdog caught collective operation timeout: WorkNCCL(OpType=BROADCAST, ...)",
    remedy="There is no automatic fix. Call `model.module` on the one rank, or run the code on all of them.",
    example=Example(
        """
        import torch
        from torch.nn.parallel import DistributedDataParallel

        def validate(net, images, rank):
            model = DistributedDataParallel(net)
            if rank == 0:
                with torch.no_grad():
                    print(model(images).mean())
            torch.distributed.barrier()
        """
    ),
    find=find,
)

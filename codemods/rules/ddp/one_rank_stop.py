"""A training loop that some ranks leave while the others go on."""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.dataflow import follow, stores_of
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Instance
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    ancestors,
    arguments,
    call_of,
    conditions,
    function_of,
    inside,
    last_name,
    parent,
    source_of_target,
    text,
    within,
)
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.ddp.handwritten import wrappers
from codemods.rules.ddp.handwritten.ranks import one_rank_test

_SHARES = re.compile(r"reduce|gather|broadcast|synchroni[sz]e_|sync_|^join$|^Join$")
_LOOPS = ast.For | ast.While


def find(project: Project) -> Iterator[Diagnosis]:
    if not project.fact(wrappers.ddp_wraps):
        return
    calls = set(wrappers.calls(project))
    for loop in _training_loops(project, calls):
        if _shares_values(project, loop):
            continue
        for stop in within(loop, ast.Break):
            if next(outer for outer in ancestors(stop) if isinstance(outer, _LOOPS)) is not loop:
                continue
            tests = [test for test, _ in conditions(stop) if inside(test, loop)]
            if (test := one_rank_test(stop)) and test in tests:
                cause = f"under `{text(test)}` only one rank leaves this loop"
            elif test := next((it for it in tests if _is_from_own_batches(project, it, calls)), None):
                cause = f"each rank computes `{text(test)}` from its own batches, so one can leave this loop"
            else:
                continue
            yield Diagnosis(
                stop,
                f"{cause} while the others wait for it in the next step; "
                "`all_reduce` or `broadcast` the decision first",
            )


def _training_loops(project: Project, calls: set[ast.Call]) -> list[ast.For | ast.While]:
    """The loops around a call of a wrapper that `backward` follows, here or in a caller."""
    leading = follow(calls, lambda call: project.calls.calls_of(function_of(call)))
    around = (outer for call in leading for outer in ancestors(call) if isinstance(outer, _LOOPS))
    loops = (loop for loop in dict.fromkeys(around) if within(loop, ast.Break))
    return [loop for loop in loops if "backward" in _called_in(project, loop)]


def _called_in(project: Project, loop: ast.stmt) -> set[str]:
    calls = project.calls.made_in(loop)
    return {last_name(call.func) for call in calls if last_name(call.func) != "join" or not call.args}


def _shares_values(project: Project, loop: ast.stmt) -> bool:
    """Whether a loop has a collective or a Join. Either may be what makes the ranks agree."""
    managers = (text(item.context_expr) for outer in ancestors(loop) for item in getattr(outer, "items", ()))
    return any(map(_SHARES.search, _called_in(project, loop))) or any(
        "join(" in it.lower() and "path" not in it for it in managers
    )


def _is_from_own_batches(project: Project, test: ast.expr, calls: set[ast.Call]) -> bool:
    """Whether a test depends on the wrapper's output for a batch that only this rank has."""
    outputs = [it for it in follow([test], lambda node: _inputs(project, node)) if it in calls]
    return any(_reads_a_shard(project, output) for output in outputs)


def _reads_a_shard(project: Project, output: ast.expr) -> bool:
    """Whether a batch comes from a DistributedSampler. Without one, every rank gets the same result."""
    samplers = set(project.calls_to("torch.utils.data.DistributedSampler"))
    batch = arguments(output) if isinstance(output, ast.Call) else []
    return not samplers.isdisjoint(follow(batch, lambda node: _inputs(project, node)))


def _inputs(project: Project, node: ast.expr) -> list[ast.expr]:
    """What an expression is computed from, and the tests that choose between its assignments."""
    if stores := stores_of(project, node):
        return [source for store in stores for source in _sources(project, store)]
    if isinstance(node, ast.Call) and last_name(node.func) == "len":
        return []
    parts = (it.value if isinstance(it, ast.keyword) else it for it in ast.iter_child_nodes(node))
    found = [part for part in parts if isinstance(part, ast.expr)]
    if isinstance(node, ast.Call):
        found += project.calls.results(node)
    elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        found += _fed_to(project, node.value)
    return found


def _sources(project: Project, store: ast.AST) -> list[ast.expr]:
    if isinstance(store, ast.arg):
        return project.calls.passed_to(store)[0]
    if not isinstance(store, ast.expr):
        return []
    return [*filter(None, [source_of_target(store)]), *(test for test, _ in conditions(store))]


def _fed_to(project: Project, holder: ast.Name) -> list[ast.expr]:
    """The arguments of an object's calls: `stopper.step(loss)` decides `stopper.should_stop`."""
    objects = (it for it in scopes.bindings(holder) if isinstance(it, ast.Name) and _is_object(project, it))
    uses = (use for it in objects for use in scopes.uses(it))
    calls = filter(None, (call_of(use) or call_of(parent(use)) for use in uses))
    return [given for call in calls for given in arguments(call)]


def _is_object(project: Project, name: ast.Name) -> bool:
    return all(
        isinstance(value, Instance) and not project.classes.is_layer(value) for value in project.infer(name)
    )


RULE = Rule(
    name="one-rank-stop",
    group="ddp",
    title="Stop training on every rank together",
    finds="""A `break` out of a loop that trains a `DistributedDataParallel` wrapper, if only rank 0 reaches
        it, or if it depends on a loss or a score from the rank's own batches. A loop that reduces, gathers or
        broadcasts anything is left alone.""",
    why="""Early stopping then ends the loop on some ranks only. The others wait for them in the next
        `backward` until the job times out.""",
    error="Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE, ...)",
    remedy="""There is no automatic fix. Pass the score through `torch.distributed.all_reduce`, or `broadcast`
        rank 0's decision, and then stop on every rank.""",
    example=Example(
        """
        from torch.nn.parallel import DistributedDataParallel

        def train(net, batches, rank, is_good_enough):
            model = DistributedDataParallel(net)
            for batch in batches:
                model(batch).backward()
                if rank == 0 and is_good_enough(net):
                    break
        """
    ),
    find=find,
)

"""Error handlers and clean-up code around training, which under torchrun one rank could run alone.

try: loss.backward()
except RuntimeError: continue      # or `except KeyboardInterrupt`, `finally: save()`, `with Logger()`
"""

import ast
import re
from collections.abc import Iterator, Sequence

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.inference.values import Instance
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.pytorch.wrappers import wrapper_uses
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    ancestors,
    block_of,
    call_of,
    function_of,
    last_name,
    statement_of,
    text,
    within,
)
from codemods.editing.edits import Insert, Support, fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.ddp.edits.changes import has_earlier_support, is_support_call
from codemods.rules.ddp.scripts.entry_points import entry_points

_ANY_ERROR = re.compile(r"\b(Base)?Exception\b")
_OUT_OF_MEMORY = re.compile(r"\bRuntimeError\b|MemoryError\b")
_WRITES = words("save once open_once open_checkpoint open_with")


def _find(project: Project) -> Iterator[Diagnosis]:
    entries = [entry for entry in project.fact(entry_points) if entry.is_converted]
    if not entries or project.fact(has_earlier_support):
        return
    for module in dict.fromkeys(module for entry in entries for module in entry.reach.modules):
        for statement, diagnosis in _in_module(project, module):
            if any(statement in entry.reach for entry in entries):
                yield diagnosis


def _in_module(project: Project, module: Module) -> Iterator[tuple[ast.stmt, Diagnosis]]:
    for block in module.nodes(ast.Try):
        resuming = [handler for handler in block.handlers if _resumes(project, block, handler)]
        is_stopped = any("KeyboardInterrupt" in _caught(handler) for handler in block.handlers)
        if not (resuming or is_stopped or _writes(project, [*block.handlers, *block.finalbody])):
            continue
        if _is_shared(block) or not _runs_model(project, block.body):
            continue
        yield block, _shared_errors(block, resuming) if resuming else _shared_interrupts(block)
    for context in module.nodes(ast.With):
        exits = [method for item in context.items for method in _exit_methods(project, item.context_expr)]
        if (
            exits
            and not _is_shared(context)
            and _writes(project, exits)
            and _runs_model(project, context.body)
        ):
            yield context, _shared_interrupts(context)
    for call in project.calls_in(module, words("atexit.register")):
        if not _is_shared(statement := statement_of(call)) and _writes(project, [call]):
            yield statement, _shared_interrupts(statement)


def _shared_interrupts(statement: ast.stmt) -> Diagnosis:
    message = "Under torchrun, Ctrl-C or a failed rank could stop the other ranks before they save."
    return Diagnosis(statement, message, fix(Insert(statement, (Support("share_interrupts"), "()"))))


def _shared_errors(block: ast.Try, handlers: list[ast.ExceptHandler]) -> Diagnosis:
    barrier = Support("barrier"), "()"
    edits = [Insert(block, (Support("share_errors"), "()"))]
    edits += [Insert(handler.body[0], barrier) for handler in handlers]
    if not isinstance(block.body[-1], ast.Return | ast.Continue | ast.Break | ast.Raise):
        edits.append(Insert(block.body[-1], barrier, after=True))
    message = (
        "Under torchrun, only the rank that runs out of memory would catch the error. The others would hang."
    )
    return Diagnosis(block, message, fix(*edits))


def _caught(handler: ast.ExceptHandler) -> str:
    return text(handler.type) if handler.type else "BaseException"


def _resumes(project: Project, block: ast.Try, handler: ast.ExceptHandler) -> bool:
    """Whether this handler can catch an out-of-memory error and let training go on."""
    last = handler.body[-1]
    ends = isinstance(last, ast.Expr) and last_name(getattr(last.value, "func", last)) in ("exit", "_exit")
    goes_on = any(isinstance(it, ast.Continue | ast.Return) for it in ast.walk(handler))
    if not goes_on and (ends or isinstance(last, ast.Raise)):
        return False
    if _OUT_OF_MEMORY.search(_caught(handler)):
        return True
    return bool(_ANY_ERROR.search(_caught(handler))) and _may_repeat(project, block)


def _may_repeat(project: Project, block: ast.Try) -> bool:
    """Whether a `try` can run more than once. One around the whole training does not."""
    if any(isinstance(it, ast.For | ast.While) for it in ancestors(block)):
        return True
    nodes = (node for code in _reached(project, block.body) for node in ast.walk(code))
    loops = (node for node in nodes if isinstance(node, ast.For | ast.While))
    return bool(function_of(block)) and not any(_runs_model(project, loop.body) for loop in loops)


def _is_shared(statement: ast.stmt) -> bool:
    """Whether the fix has been applied to this statement already."""
    block = block_of(statement)
    return any(
        re.search(r"\.share_(errors|interrupts)\(\)$", text(it))
        for it in block[: block.index(statement)][-1:]
    )


def _exit_methods(project: Project, context: ast.expr) -> list[ast.AST]:
    classes = (value.cls for value in project.infer(context) if isinstance(value, Instance))
    members = (member for cls in classes for owner in project.classes.mro(cls) for member in owner.body)
    return [member for member in members if getattr(member, "name", "") == "__exit__"]


def _reached(project: Project, code: Sequence[ast.AST]) -> list[ast.AST]:
    """The code itself, and the functions that it can run."""
    calls = (call for node in code for call in within(node, ast.Call))
    return [*code, *project.calls.reach(it for call in calls for it in project.calls.run_by(call))]


def _calls(project: Project, code: Sequence[ast.AST]) -> Iterator[ast.Call]:
    return (call for node in _reached(project, code) for call in within(node, ast.Call))


def _writes(project: Project, code: Sequence[ast.AST]) -> bool:
    return any(last_name(it.func) in _WRITES and is_support_call(project, it) for it in _calls(project, code))


def _runs_model(project: Project, body: list[ast.stmt]) -> bool:
    if runs_on_replica(project, body[0]):
        return False
    wrapped = set(map(call_of, project.fact(wrapper_uses)))
    return any(
        call in wrapped
        or last_name(call.func) == "backward"
        or (last_name(call.func) in ("run", "run_apart") and is_support_call(project, call))
        for call in _calls(project, body)
    )


RULE = Rule(
    name="caught-error",
    group="ddp",
    title="Catch an error or Ctrl-C on every rank",
    finds="""
        In a converted script, a `try` around training that goes on after an error, that catches
        `KeyboardInterrupt`, or that saves in `except` or `finally`. Also a `with` block or an `atexit`
        function that saves.
    """,
    why="""
        One rank may run out of memory while the others wait for its gradients, and a signal finds each rank
        at another place. The job then hangs, and the checkpoint that the script meant to save is lost.
    """,
    error="",
    remedy="""
        The fix calls `ddp.share_interrupts()` first, so that Ctrl-C reaches all ranks at one step. Where
        training goes on after an error it calls `ddp.share_errors()`, and adds a barrier at the end of the
        `try` and at the start of the handler, through which all ranks get the error. Gradients are then
        reduced after the backward pass and not during it. See [interruptions](../interruptions.md).
    """,
    example=Example(
        before="""
            import torch
            import ddp_support as ddp
            ddp.setup()

            model = ddp.parallelize(torch.nn.Linear(4, 2).cuda())
            for batch in torch.ones(8, 64, 4):
                try:
                    model(batch).sum().backward()
                except torch.cuda.OutOfMemoryError:
                    print("skipped a batch")
        """,
        after="""
            import torch
            import ddp_support as ddp
            ddp.setup()

            model = ddp.parallelize(torch.nn.Linear(4, 2).cuda())
            for batch in torch.ones(8, 64, 4):
                ddp.share_errors()
                try:
                    model(batch).sum().backward()
                    ddp.barrier()
                except torch.cuda.OutOfMemoryError:
                    ddp.barrier()
                    print("skipped a batch")
        """,
        path="train.py",
    ),
    find=_find,
)

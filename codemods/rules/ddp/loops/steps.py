"""The parts of a training step that is a per-sample loss of one model's outputs, or why a loop is none."""

import ast
from dataclasses import dataclass

from codemods.analysis import scopes
from codemods.analysis.project import Project
from codemods.analysis.source import start
from codemods.analysis.syntax import (
    Loop,
    ancestors,
    argument,
    arguments,
    assigned_value,
    call_of,
    call_taking,
    conditions,
    function_of,
    inside,
    is_constant,
    keyword,
    last_name,
    parent,
    root_of,
    statement_of,
    string,
    text,
    within,
)
from codemods.analysis.torch_api import words
from codemods.analysis.values import External, Made
from codemods.rules.ddp.loops.datasets import effect_of_loading
from codemods.rules.ddp.loops.rows import Kind, Rows, dimension_read, is_same_on_every_rank

_LOSSES = words(
    """CrossEntropyLoss NLLLoss BCELoss BCEWithLogitsLoss HuberLoss KLDivLoss L1Loss MSELoss SmoothL1Loss
    MultiLabelSoftMarginLoss cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits
    huber_loss kl_div l1_loss mse_loss smooth_l1_loss multilabel_soft_margin_loss"""
)
_READERS = words("max argmax topk eq")
_AUTOGRAD = words("grad grad_fn register_hook retain_grad requires_grad_")
_SIZES = words("size shape numel nelement")


class Unfit(Exception):
    def __init__(self, node: ast.AST, reason: str) -> None:
        self.node, self.reason = node, reason


@dataclass(frozen=True)
class Header:
    loop: ast.For
    loader: ast.expr
    batch: ast.expr


@dataclass(frozen=True)
class Step:
    model_call: ast.Call
    losses: list[ast.Call]
    reads: dict[ast.expr, str]
    """The other uses of one rank's samples, each with the method that gives it those of all ranks."""
    folded: ast.expr | None
    """An input of the model that went through `view(-1, ...)`. The job stops if that added rows."""


def header_of(project: Project, loop: ast.For) -> Header:
    """Looks through `enumerate` and progress bars, which take a batch only when the loop does."""
    loader, batch = loop.iter, loop.target
    while True:
        loader = _progress_bar(project, loader, loop) or loader
        if not isinstance(loader, ast.Call):
            return Header(loop, loader, batch)
        is_numbered = project.names(loader.func) == {"enumerate"}
        if is_numbered and isinstance(batch, ast.Tuple | ast.List) and len(batch.elts) == 2:
            batch = batch.elts[1]
        elif not _is_tqdm(project, loader):
            raise Unfit(loop, f"it takes its batches from `{text(loader.func)}(...)`, and not from a loader")
        if not (inner := argument(loader, 0, "iterable")):
            raise Unfit(loop, "it does not take its batches from a loader")
        loader = inner


def _is_tqdm(project: Project, call: ast.Call) -> bool:
    return any(name.startswith("tqdm.") and name.endswith(".tqdm") for name in project.names(call.func))


def _progress_bar(project: Project, node: ast.expr, loop: ast.For) -> ast.Call | None:
    """The call behind `bar`, if it is made beside the loop and nothing else iterates over it."""
    made = scopes.bindings(node) if isinstance(node, ast.Name) else []
    if len(made) != 1 or not isinstance(bar := made[0], ast.Name):
        return None
    item = parent(bar)
    call = item.context_expr if isinstance(item, ast.withitem) else assigned_value(bar)
    if not isinstance(call, ast.Call) or not _is_tqdm(project, call):
        return None
    is_private = all(use is node or isinstance(parent(use), ast.Attribute) for use in scopes.uses(bar))
    if not is_private or parent(loop) not in (statement_of(call), parent(statement_of(call))):
        raise Unfit(node, f"its progress bar `{bar.id}` is made or used elsewhere")
    return call


def step_of(project: Project, header: Header) -> Step:
    loop, rows = header.loop, Rows(project, header.loop, header.batch)
    _check_loader(project, header.loader)
    calls = [call for call in within(loop, ast.Call) if not inside(call, loop.iter)]
    backward = next(call for call in calls if is_backward(call))
    if not _always_differentiates(loop.body):
        raise Unfit(backward, "it does not call `backward()` for every batch, so it may also evaluate")
    for call in calls:
        is_special = is_backward(call) and (keyword(call, "create_graph") or keyword(call, "inputs"))
        if is_special or "torch.autograd.grad" in project.names(call.func):
            raise Unfit(call, "it takes gradients in another way than by a plain `backward()`")
    rows.model_call = model_call = _model_call(project, rows, calls, loop)
    losses = []
    for call in (call for call in calls if _end(call) <= _end(backward) and _is_loss(project, call)):
        rows.keep_up_to(call)
        if (rows.kind(call.args[0]) or 0) >= Kind.OUTPUTS and rows.kind(call.args[1]):
            losses.append(call)
    if not losses:
        raise Unfit(
            backward, "its loss is not one of torch's per-sample losses of the outputs and the labels"
        )
    rows = Rows(project, loop, header.batch)
    rows.model_call = model_call
    rows.keep_up_to(losses[-1])
    rows.understand(*arguments(model_call), *(part for loss in losses for part in loss.args))
    folded = next((it for it in arguments(model_call) if rows.kind(it) == Kind.BLOCKS), None)
    step = Step(model_call, losses, reads_of(rows, loop), folded)
    _check_order(step, loop)
    _check_loss(step, loop, backward)
    return step


def reads_of(rows: Rows, loop: ast.For) -> dict[ast.expr, str]:
    reads, names = {}, list(rows.other_reads())
    # A field that is stored into the gathered batch must also be read from there.
    as_a_whole = {name.id for name in names if rows.field_around(name) is name}
    for name in names:
        on_one_rank = any("rank()" in text(test) for test, _ in conditions(name) if inside(test, loop))
        if function_of(name) is not function_of(loop) or on_one_rank or not rows.kind(name):
            raise Unfit(name, f"`{name.id}` is read where the ranks' samples cannot be put together")
        if isinstance(name.ctx, ast.Store) or last_name(parent(rows.field_around(name))) in _AUTOGRAD:
            raise Unfit(name, f"`{name.id}` is changed in place, or its gradient is used")
        node = name if name.id in as_a_whole else rows.field_around(name)
        if not is_same_on_every_rank(node):
            taker = call_taking(node)
            is_size = last_name(parent(node)) in _SIZES or (taker and last_name(taker.func) == "len")
            reads[node] = "sized" if is_size and (rows.kind(node) or 0) < Kind.OUTPUTS else "whole"
    return reads


def is_backward(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and call.func.attr == "backward"


def _always_differentiates(block: list[ast.stmt]) -> bool:
    def does(statement: ast.stmt) -> bool:
        match statement:
            case ast.If():
                return _always_differentiates(statement.body) and _always_differentiates(statement.orelse)
            case ast.With():
                return _always_differentiates(statement.body)
        return isinstance(statement, ast.Expr) and any(map(is_backward, within(statement, ast.Call)))

    return any(map(does, block))


def _is_reference(node: ast.AST) -> bool:
    """Whether an expression can be evaluated once more, and earlier, with no effect."""
    return isinstance(root_of(node), ast.Name) and not any(isinstance(it, ast.Call) for it in ast.walk(node))


def _check_loader(project: Project, loader: ast.expr) -> None:
    made = [value.call for value in project.infer(loader) if isinstance(value, Made)]
    if not _is_reference(loader):
        raise Unfit(loader, "it does not take its batches from a loader")
    if made and all(argument(call, 6, "collate_fn") for call in made):
        raise Unfit(loader, "its loader has a `collate_fn`, which may pad or mix the samples of a batch")
    lasting = [argument(call, None, "persistent_workers") for call in made]
    if made and all(flag and not is_constant(flag, False) for flag in lasting):
        raise Unfit(loader, "its loader has persistent workers, which keep their own copy of the dataset")
    if effect := effect_of_loading(project, made):
        raise Unfit(loader, f"loading a sample {effect}, and a rank would load only its own")


def _model_call(project: Project, rows: Rows, calls: list[ast.Call], loop: ast.For) -> ast.Call:
    for call in calls:
        if any(map(project.classes.is_wrapper, project.infer(call.func))):
            rows.keep_up_to(call)
            for node in arguments(call):
                if not (rows.is_plain(node) or rows.kind(node) in (Kind.BATCH, Kind.SAMPLES, Kind.BLOCKS)):
                    raise Unfit(
                        node, f"the model is given `{text(node)}`, which is not just part of the batch"
                    )
            if not (_is_reference(call.func) and scopes.means_the_same_at(call.func, loop)):
                raise Unfit(call, "the model is chosen inside the loop")
            return call
    raise Unfit(loop, "it does not call a wrapped model itself")


def _is_loss(project: Project, call: ast.Call) -> bool:
    if len(call.args) != 2 or any(not word.arg for word in call.keywords):
        return False
    for value in project.infer(call.func):
        if isinstance(value, Made | External) and value.name.startswith("torch.nn."):
            settings = value.call if isinstance(value, Made) else call
            if (
                value.name.rpartition(".")[2] in _LOSSES
                and string(argument(settings, None, "reduction")) != "none"
            ):
                return True
    return False


def _end(node: ast.expr) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def _is_only_read(node: ast.expr) -> bool:
    """`outputs.max(1)`, `labels == ...` and the like, which leave the samples as they are."""
    subject = parent(node) if last_name(parent(node)) == "data" else node
    call = call_taking(subject) or call_of(parent(subject))
    return isinstance(parent(subject), ast.Compare) or (call is not None and last_name(call.func) in _READERS)


def _check_order(step: Step, loop: ast.For) -> None:
    for call in (step.model_call, *step.losses):
        inner = next(outer for outer in ancestors(call) if isinstance(outer, Loop))
        if inner is not loop or scopes.scope_of(call) is not scopes.scope_of(loop):
            raise Unfit(call, f"`{text(call.func)}` is called in an inner loop or function")
    for node, method in step.reads.items():
        if method == "whole" and start(node) < _end(step.losses[-1]) and not _is_only_read(node):
            raise Unfit(
                node, f"`{text(node)}` is used before the loss in a way that may mix or change samples"
            )


def _check_loss(step: Step, loop: ast.For, backward: ast.Call) -> None:
    """What is differentiated must come from the losses alone, or the step would gather after all."""
    sources: list[ast.AST] = [backward]
    for source in sources:
        nodes = set(ast.walk(source))
        for node, method in step.reads.items():
            if node in nodes and method == "whole" and dimension_read(node) is None:
                raise Unfit(node, f"the loss also depends on `{text(node)}` as a whole")
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        stores = (it for it in within(loop, ast.Name) if it.id in names and isinstance(it.ctx, ast.Store))
        statements = (statement_of(store) for store in stores if start(store) < start(backward))
        sources += {it for it in statements if not isinstance(it, Loop)}.difference(sources)
    if not any(inside(loss, source) for loss in step.losses for source in sources):
        raise Unfit(backward, "what it differentiates does not come from a per-sample loss")

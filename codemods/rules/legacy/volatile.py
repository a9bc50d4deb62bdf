import ast
from collections.abc import Iterator

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Tensor
from codemods.analysis.pytorch.gradients import is_without_gradients, reaches_backward, runs_backward
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    call_of,
    call_taking,
    conditions,
    function_of,
    is_constant,
    keyword,
    last_name,
    parent,
    returned,
    root_of,
    statement_of,
    targets_of,
    within,
)
from codemods.editing.edits import Decorate, Edit, Enclose, Fix, Imported, RemoveArgument, fix
from codemods.rules.base import Diagnosis, Example, Rule

_IGNORED = "`volatile` has no effect since torch 0.4, so gradients are recorded and can exhaust the memory"


def find(project: Project) -> Iterator[Diagnosis]:
    for call in project.calls_to(torch_api.VARIABLE):
        if not (word := keyword(call, "volatile")) or is_constant(word.value, False):
            continue
        sources = (
            [call] if is_constant(word.value, True) else _callers_passing_true(project, call, word.value)
        )
        fixes = [_without_gradients(project, source) for source in sources]
        if not fixes or None in fixes:
            yield Diagnosis(
                word, f"{_IGNORED}; run the model under `torch.no_grad()` where it takes this value"
            )
            continue
        edits = [edit for found in fixes if found for edit in found.edits]
        remedy = "uses `torch.no_grad()`" if edits else "removes it, as nothing here depends on it"
        safe = all(found and found.safe for found in fixes)
        yield Diagnosis(
            word, f"{_IGNORED}; the fix {remedy}", fix(RemoveArgument(call, word), *edits, safe=safe)
        )


def _callers_passing_true(project: Project, call: ast.Call, flag: ast.expr) -> list[ast.Call]:
    """For a helper that returns `Variable(x, volatile=flag)`, the calls that pass True for the flag."""
    parameters = scopes.bindings(flag) if isinstance(flag, ast.Name) else []
    if len(parameters) != 1 or not isinstance(parameters[0], ast.arg) or _model_calls(project, call)[0]:
        return []
    passed, complete = project.calls.passed_to(parameters[0])
    asking = [call_taking(node) for node in passed if is_constant(node, True)]
    if not complete or None in asking or not all(isinstance(node, ast.Constant) for node in passed):
        return []
    return [caller for caller in asking if caller]


def _model_calls(project: Project, source: ast.expr) -> tuple[dict[ast.Call, ast.expr], bool]:
    """Returns the calls that compute with a value, each with the argument that holds it.

    Also returns whether the value escapes its function, by being returned or stored.
    """
    queue, calls, escapes = [source], {}, False
    for node in queue:
        outer = parent(node)
        if isinstance(outer, ast.Attribute) and (method := call_of(outer)):
            queue += [method] if outer.attr not in torch_api.METADATA | torch_api.READOUTS else []
        elif (call := call_taking(node)) and not _is_loss_target(project, call, node):
            calls[call] = node
        elif isinstance(outer, ast.Tuple | ast.ListComp) and not targets_of(node):
            queue.append(outer)
        stored = [n for t in targets_of(node) for n in (t.elts if isinstance(t, ast.Tuple) else [t])]
        escapes |= isinstance(outer, ast.Return) or not all(isinstance(name, ast.Name) for name in stored)
        queue += [
            use
            for name in stored
            if isinstance(name, ast.Name)
            for use in scopes.uses(name)
            if use not in queue
        ]
    return calls, escapes


def _is_loss_target(project: Project, call: ast.Call, node: ast.expr) -> bool:
    """Whether a value is only the target of a loss, or passed to `len`. Neither records gradients."""
    name = last_name(call.func).lower()
    is_loss = "loss" in name or "crit" in name or project.infer(call) == {Tensor("scalar")}
    return name == "len" or (is_loss and call.args[:1] != [node])


def _without_gradients(project: Project, source: ast.Call) -> Fix | None:
    """The edits that put the uses of a volatile value under `torch.no_grad()`, or None if that fails."""
    calls, escapes = _model_calls(project, source)
    calls = {call: node for call, node in calls.items() if not is_without_gradients(call)}
    if not calls:
        return None if escapes else fix()
    function, no_grad = function_of(source), (Imported("torch"), ".no_grad()")
    if isinstance(function, ast.FunctionDef) and _only_evaluates(project, function, source):
        return fix(Decorate(function, no_grad))
    statements = dict.fromkeys(map(statement_of, calls))
    if any(map(_may_be_another_value, calls.values())) or not all(map(_can_be_enclosed, statements)):
        return None
    edits: list[Edit] = [Enclose(statement, statement, ("with ", *no_grad, ":")) for statement in statements]
    return fix(*edits, safe=not any(reaches_backward(project, call) for call in calls))


def _can_be_enclosed(statement: ast.stmt) -> bool:
    """Whether a statement can go into a `with` block. Around a `yield`, it would affect the caller too."""
    yields = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(statement))
    return not yields and not hasattr(statement, "body")


def _only_evaluates(project: Project, function: ast.FunctionDef, source: ast.Call) -> bool:
    """Whether the whole function can run under `torch.no_grad()`."""
    if conditions(source) or runs_on_replica(project, source) or function.name.startswith("__"):
        return False
    variables = (call for call in within(function, ast.Call) if last_name(call.func) == "Variable")
    if any(
        last_name(call.args[0]) == "data" and not keyword(call, "volatile") for call in variables if call.args
    ):
        return False  # `Variable(y.data)` was the way to train on a volatile result
    stored = [s.value for s in within(function, ast.Assign) if isinstance(s.targets[0], ast.Attribute)]
    passed_on = [s.value for s in within(function, ast.Expr)]  # by `yield` or `append`
    results = [*returned(function), *stored, *passed_on]
    return not runs_backward(project, function) and not any(reaches_backward(project, r) for r in results)


def _may_be_another_value(node: ast.expr) -> bool:
    """Whether a variable is volatile on one path only, as when a function both trains and evaluates."""
    root = root_of(node)
    bindings = scopes.bindings(root) if isinstance(root, ast.Name) else []
    volatile = [b for b in bindings if isinstance(b, ast.Name) and "volatile" in ast.unparse(statement_of(b))]
    return len(bindings) > 1 and volatile != bindings


RULE = Rule(
    name="volatile",
    group="legacy",
    title="Replace volatile=True with torch.no_grad()",
    finds="`Variable(x, volatile=True)`, also in a helper that is passed the flag.",
    why="""`volatile` has no effect since torch 0.4. Evaluation that relied on it records a graph for
        every batch, and can run out of memory.""",
    error="UserWarning: volatile was removed and now has no effect. Use `with torch.no_grad():` instead.",
    remedy="""A function that only evaluates gets `@torch.no_grad()`. Elsewhere, the statements that
        pass the value to a model run under `with torch.no_grad():`. That is unsafe when their
        result reaches `backward()`, because gradients flow through them today. A value that is
        stored or returned is reported.""",
    example=Example(
        """
        import torch
        from torch.autograd import Variable

        def predict(model, images):
            return model(Variable(images, volatile=True))
        """,
        """
        import torch
        from torch.autograd import Variable

        @torch.no_grad()
        def predict(model, images):
            return model(Variable(images))
        """,
    ),
    find=find,
)

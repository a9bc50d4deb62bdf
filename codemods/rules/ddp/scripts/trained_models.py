"""The models that a project trains: those whose parameters reach an optimizer.

optimizer = SGD(model.parameters())
optimizer = Adam([{"params": net.head.parameters()}])

A wrong guess is harmless, since `distribute` keeps the results of any module.
"""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.classes import is_self
from codemods.analysis.inference.containers import mutation
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import UNKNOWN
from codemods.analysis.source import scopes
from codemods.analysis.source.file_kinds import is_test
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    Comprehension,
    arguments,
    call_of,
    is_load,
    last_name,
    module_of,
    parent,
    root_of,
    source_of_target,
    start,
    statement_of,
    text,
    within,
)
from codemods.rules.ddp.scripts.wrapper_references import wrapper_references

DISTRIBUTE = "ddp_support.distribute"
_PARAMETERS = ("parameters", "named_parameters")
_LAYERS = ("modules", "named_modules", "children", "named_children")
_OPTIMIZER = re.compile(r"(?!.*(scheduler|swa_utils)).*(optim|Adam|SGD)", re.I)
_MOST_STEPS = 200


def makes_no_replicas(project: Project) -> bool:
    """Whether a project is converted, or is about to be, without DataParallel."""
    is_chosen = any(project.calls_to(DISTRIBUTE)) or (project.options.single_gpu and project.fact(trained))
    return bool(is_chosen) and not project.fact(wrapper_references)


def trained(project: Project) -> list[ast.expr]:
    """The trained models, each as the expression whose `parameters()` are taken."""
    found = [
        model
        for module in project.modules
        if module.path.endswith(".py") and "optim" in module.text and not is_test(module)
        for call in _optimizers(project, module)
        for model in _models(project, call)
    ]
    return sorted(dict.fromkeys(found), key=lambda node: (module_of(node).path, start(node)))


def _optimizers(project: Project, module: Module) -> Iterator[ast.Call]:
    for call in module.nodes(ast.Call):
        if not (call.args or call.keywords):
            continue
        is_kept = isinstance(statement := parent(call), ast.Assign)
        targets = statement.targets if isinstance(statement, ast.Assign) else []
        is_named = is_kept and any(re.search(r"optim|(\b|_)opt(\b|_)", last_name(it)) for it in targets)
        if is_named or (_OPTIMIZER.match(text(call.func)) and not isinstance(statement, ast.Expr)):
            yield call


def _models(project: Project, optimizer: ast.Call) -> list[ast.expr]:
    given = arguments(optimizer)
    if not project.calls.targets(optimizer) and (models := [it for it in given if _is_layer(project, it)]):
        return models  # a package's `create_optimizer(args, model)`
    queue: list[ast.AST] = [
        it for it in given if it is given[0] or getattr(parent(it), "arg", "") == "params"
    ]
    found: list[ast.expr] = []
    for node in queue:
        owners = [it.value for it in within(node, ast.Attribute) if it.attr in _PARAMETERS and call_of(it)]
        found += filter(None, (_outermost(project, it) for it in owners))
        if len(queue) < _MOST_STEPS:
            queue += [it for it in dict.fromkeys(_origins(project, node, owners)) if it not in queue]
    return found


def _is_layer(project: Project, node: ast.expr) -> bool:
    values = project.infer(node) if isinstance(node, ast.Name | ast.Attribute) else frozenset()
    is_guessed = UNKNOWN in values and bool(re.fullmatch(r"model|net(work)?", last_name(node)))
    return is_guessed or any(map(project.classes.is_layer, values))


def _origins(project: Project, node: ast.AST, owners: list[ast.expr]) -> Iterator[ast.AST]:
    """The code from which a collection of parameters is filled."""
    if isinstance(node, ast.Call):
        yield from project.calls.results(node)
    if isinstance(node, ast.Attribute) and is_self(node.value):
        stores = (it for it in module_of(node).attributes[node.attr] if not is_load(it) or mutation(it))
        yield from map(statement_of, stores)
    roots = set(map(root_of, owners))
    for name in within(node, ast.Name):
        if name in roots or not is_load(name) or not _may_hold_parameters(name):
            continue
        for binding in scopes.bindings(name):
            if isinstance(binding, ast.arg):
                yield from project.calls.passed_to(binding)[0]
            elif isinstance(binding, ast.Name):
                yield from filter(None, [source_of_target(binding)])
                yield from (statement_of(it) for it in scopes.uses(binding) if _is_added_to(it))


def _may_hold_parameters(name: ast.Name) -> bool:
    """Whether a name may be a collection of parameters. The `args` of `args.lr` is not."""
    outer = parent(name)
    return not isinstance(outer, ast.Attribute) or outer.attr in ("values", "items")


def _is_added_to(use: ast.expr) -> bool:
    outer = parent(use)
    return _is_added_to(outer) if isinstance(outer, ast.Subscript) and is_load(outer) else bool(mutation(use))


def _outermost(project: Project, layer: ast.expr) -> ast.expr | None:
    """`model` for `model.head`, and for `layer` in `for layer in model.modules()`."""
    if isinstance(layer, ast.Name):
        for source in map(
            source_of_target, (it for it in scopes.bindings(layer) if isinstance(it, ast.Name))
        ):
            if isinstance(source, ast.Call) and last_name(source.func) in _LAYERS:
                return _outermost(project, getattr(source.func, "value", source))
    inner: ast.expr = layer
    while isinstance(inner, ast.Attribute | ast.Subscript):
        inner = inner.value
        layer = inner if _is_layer(project, inner) else layer
    bindings = (it for name in within(layer, ast.Name) for it in scopes.bindings(name))
    is_local = any(isinstance(scopes.scope_of(it), Comprehension | ast.Lambda) for it in bindings)
    return None if is_local or any(isinstance(it, ast.Call) for it in ast.walk(layer)) else layer

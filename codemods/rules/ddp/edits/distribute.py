"""Inserts `distribute(model)` once for each model, above the code that makes its optimizer."""

import ast

from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    ancestors,
    block_of,
    is_main_guard,
    parent,
    same,
    start,
    statement_of,
    text,
)
from codemods.editing.edits import Insert, Support


def insertions(models: list[ast.expr]) -> list[Insert]:
    chosen: list[tuple[ast.expr, ast.stmt]] = []
    for model in models:
        place = _place(model)
        if not any(_covers(*earlier, model, place) for earlier in chosen):
            chosen.append((model, place))
    return [Insert(place, (Support("distribute"), f"({text(model)})")) for model, place in chosen]


def _place(model: ast.expr) -> ast.stmt:
    """The statement to insert above. That is a whole `if` between optimizers, if the model exists there."""
    place = statement_of(model)
    while isinstance(outer := parent(place), ast.If | ast.For) and not _is_set_in(model, outer):
        if is_main_guard(outer):
            break
        place = outer
    return place


def _is_set_in(model: ast.expr, branch: ast.If | ast.For) -> bool:
    """Whether a model may exist only in this branch or loop."""
    if isinstance(model, ast.Name) or not scopes.means_the_same_at(model, branch):
        return not scopes.means_the_same_at(model, branch)
    is_elif = isinstance(outer := parent(branch), ast.If) and outer.orelse == [branch]
    is_choice = isinstance(branch, ast.If) and "opt" in text(branch.test).lower()
    return not (is_choice or is_elif)


def _covers(first: ast.expr, first_place: ast.stmt, model: ast.expr, place: ast.stmt) -> bool:
    """Whether an earlier insertion already distributes this model before `place` runs."""
    if not same(first, model) or scopes.bindings(first) != scopes.bindings(model):
        return False
    later = (it for it in (place, *ancestors(place)) if isinstance(it, ast.stmt))
    is_after = any(it in block_of(first_place) and start(it) >= start(first_place) for it in later)
    return is_after and scopes.scope_of(first_place) is scopes.scope_of(place)

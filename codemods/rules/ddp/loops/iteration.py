"""Where a program takes batches from a loader, and the variables or expressions that receive them.

for step, (x, y) in enumerate(tqdm(loader)): ...
batches = iter(loader); batch = next(batches)
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from codemods.analysis.inference.dataflow import holders_of, reads, sources
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import UNKNOWN, Instance, Made, Value
from codemods.analysis.source.files import Module, start
from codemods.analysis.source.syntax import argument, call_taking, last_name, parent, text
from codemods.rules.ddp.edits.changes import is_support_call

_ITERATORS = ("enumerate", "iter", "zip", "islice", "tqdm", "track")
_LIKE_A_LOADER = re.compile(r"load|queue|^dl|_dl|batches", re.I)


class CannotShard(Exception):
    def __init__(self, node: ast.AST, reason: str) -> None:
        self.node, self.reason = node, reason


@dataclass(frozen=True)
class Iteration:
    loader: ast.expr
    is_sharded: bool
    makers: frozenset[ast.Call]
    """The calls that may have made the loader. Empty if they are not known."""

    @property
    def source(self) -> ast.expr:
        return call_taking(self.loader) or self.loader if self.is_sharded else self.loader


def iterations(project: Project, module: Module) -> list[Iteration]:
    iterated = [loop.iter for loop in module.unordered(ast.For)]
    iterated += [loop.iter for loop in module.unordered(ast.comprehension)]
    for call in module.calls(*_ITERATORS):
        iterated += (
            call.args if last_name(call.func) == "zip" else filter(None, [argument(call, 0, "iterable")])
        )
    found = []
    for node in sorted(iterated, key=start):
        is_sharded = isinstance(node, ast.Call) and last_name(node.func) == "shards"
        is_sharded = is_sharded and is_support_call(project, node)
        loader = node.args[0] if is_sharded and isinstance(node, ast.Call) else node
        if isinstance(loader, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            values = project.infer(loader)
            made = [it for it in values if _is_loader(project, it)]
            name = text(loader.func if isinstance(loader, ast.Call) else loader)
            is_guessed = (not values or UNKNOWN in values) and _LIKE_A_LOADER.search(name)
            if is_sharded or ((made or is_guessed) and not _is_iterator(project, loader)):
                makers = (it.call for it in made if isinstance(it, Made | Instance) and it.call)
                found.append(Iteration(loader, is_sharded, frozenset(() if UNKNOWN in values else makers)))
    return found


def _is_loader(project: Project, value: Value) -> bool:
    if isinstance(value, Instance):
        return any(name.endswith(".DataLoader") for name in project.classes.external_bases(value.cls))
    return isinstance(value, Made) and value.name.endswith(".DataLoader")


def _is_iterator(project: Project, node: ast.expr, depth: int = 2) -> bool:
    """Whether something only passes on what another iteration yields."""
    if isinstance(node, ast.Call):
        return last_name(node.func) in (*_ITERATORS, "range", "items", "keys", "values", "shards")
    given = sources(project, node) if depth else []
    return any(it and _is_iterator(project, it, depth - 1) for it in given)


def receivers(project: Project, iteration: Iteration) -> list[ast.expr]:
    """The targets that a batch is stored in, and the calls to `next` that return one."""
    return list(_Consumers(project).of(iteration.source, ()))


class _Consumers:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._seen: set[ast.AST] = set()

    def of(self, node: ast.expr, positions: tuple[int, ...]) -> Iterator[ast.expr]:
        """`positions` lead from an item of `node` to the batch, through enumerate's and zip's tuples."""
        if node in self._seen:
            return
        self._seen.add(node)
        outer, call = parent(node), call_taking(node)
        name = last_name(call.func) if call else ""
        if isinstance(outer, ast.For | ast.comprehension) and outer.iter is node:
            yield _unpacked(outer.target, positions)
        elif call and name in _ITERATORS:
            added = {"enumerate": (1,), "zip": (call.args.index(node),) if node in call.args else ()}
            yield from self.of(call, (*added.get(name, ()), *positions))
        elif call and name == "next" and not positions:
            yield call
        elif isinstance(outer, ast.Attribute) and outer.attr in ("next", "__next__"):
            raise CannotShard(outer, f"it takes a batch with `{text(outer)}()`")
        elif isinstance(outer, ast.Attribute | ast.Compare | ast.If) or name in ("len", "hasattr"):
            pass  # a progress bar's own methods, or a test for None
        elif isinstance(outer, ast.IfExp):
            yield from self.of(outer, positions)
        else:
            for holder in self._holders(node):
                for read in reads(self._project, holder):
                    yield from self.of(read, positions)

    def _holders(self, node: ast.expr) -> list[ast.AST]:
        outer = parent(node)
        if isinstance(outer, ast.withitem) and outer.optional_vars:
            return [outer.optional_vars]
        holders = holders_of(self._project, node)
        call = call_taking(node)
        is_known = not call or UNKNOWN not in self._project.infer(call.func)
        if not (
            holders and is_known and all(isinstance(it, ast.Name | ast.arg | ast.Attribute) for it in holders)
        ):
            raise CannotShard(node, f"`{text(node)}` goes where its batches cannot be followed")
        return holders


def _unpacked(target: ast.expr, positions: tuple[int, ...]) -> ast.expr:
    for position in positions:
        parts = target.elts if isinstance(target, ast.Tuple | ast.List) else []
        if position >= len(parts) or any(isinstance(part, ast.Starred) for part in parts):
            raise CannotShard(target, f"`{text(target)}` holds more than the batch")
        target = parts[position]
    return target

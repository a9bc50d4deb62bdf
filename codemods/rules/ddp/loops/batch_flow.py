"""Follows a batch to the model, and finds where the program needs the rows of all ranks.

x, y = x.cuda(), y.cuda()    # x goes to the model alone, and y is gathered here
outputs = model(x)
"""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import VARIABLE, words
from codemods.analysis.inference.values import UNKNOWN, Function, Instance
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Comprehension,
    Def,
    ancestors,
    arguments,
    assigned_value,
    call_of,
    call_taking,
    conditions,
    enclosing,
    function_of,
    inside,
    is_constant,
    is_load,
    is_written,
    last_name,
    parent,
    root_of,
    same,
    statement_of,
    string,
    text,
)
from codemods.rules.ddp.edits.changes import is_support_call
from codemods.rules.ddp.loops.iteration import CannotShard

# The attributes and methods of the support file's `_Shard` that need no gather.
_MEASURES = words("size shape device dtype ndim dim keys")
_MOVES = words("to cuda")
_CASTS = words("cpu float double half bfloat16 long int bool contiguous clone detach")
_RESHAPES = words("view reshape flatten squeeze unsqueeze")
_ALONG_DIMENSIONS = words("permute transpose softmax log_softmax argmax")
_LIKE_A_MODEL = re.compile(r"model|net(work)?$|^net", re.I)


@dataclass(frozen=True)
class Uses:
    """How a program uses a value that holds one rank's rows."""

    gathers: frozenset[ast.AST] = frozenset()
    """The fewest places for `ddp.gather`: expressions, or variables right after they are assigned."""
    reads: frozenset[ast.AST] = frozenset()
    """The places that need all rows."""
    moved: frozenset[ast.AST] = frozenset()
    """The reads that come after a move to the GPU."""
    models: frozenset[ast.Call] = frozenset()
    losses: frozenset[ast.Call] = frozenset()
    path: frozenset[ast.AST] = frozenset()
    """The expressions on the way to a model or a loss."""

    def __or__(self, other: "Uses") -> "Uses":
        return Uses(*(a | b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def stays_sharded(self) -> bool:
        return bool(self.models or self.losses)


def _all(parts: Iterable[Uses]) -> Uses:
    found = Uses()
    for part in parts:
        found |= part
    return found


def _read(node: ast.AST) -> Uses:
    return Uses(frozenset([node]), frozenset([node]))


class BatchFlow:
    def __init__(self, project: Project, losses: Iterable[ast.Call] = (), finds_losses: bool = False) -> None:
        """`losses` are the calls that accept sharded labels. `finds_losses` follows a model's outputs."""
        self._project, self._losses, self._finds_losses = project, frozenset(losses), finds_losses
        self._open: set[ast.AST] = set()
        self._calls: list[ast.Call] = []

    def of(self, node: ast.expr) -> Uses:
        """The uses of an expression, or of the variables in an assignment's target."""
        return self._stored(node) if isinstance(getattr(node, "ctx", None), ast.Store) else self._value(node)

    def _stored(self, target: ast.AST) -> Uses:
        if isinstance(target, ast.Tuple | ast.List):
            return _all(map(self._stored, target.elts))
        if isinstance(target, ast.Starred):
            return self._stored(target.value)
        if not isinstance(target, ast.Name | ast.arg) or _is_shared(target):
            raise CannotShard(target, f"part of the batch is stored in `{text(target)}`")
        if target in self._open:  # a loop has led back here
            return Uses()
        self._open.add(target)
        try:
            return self._variable(target)
        finally:
            self._open.remove(target)

    def _variable(self, target: ast.Name | ast.arg) -> Uses:
        uses = scopes.uses(target)
        if uses and re.fullmatch(rf"{uses[0].id} = \w+\.gather\({uses[0].id}\)", text(statement_of(uses[0]))):
            return Uses()
        elsewhere = [use for use in uses if _may_run_on_one_rank(use, target)]
        found = _all(self._value(use) for use in uses if use not in elsewhere)
        if elsewhere and (found.stays_sharded or not _can_gather_after(target)):
            raise CannotShard(elsewhere[0], f"`{elsewhere[0].id}` is read where the ranks may not be in step")
        has_many_gathers = len(found.gathers) > 2 and not found.stays_sharded and _can_gather_after(target)
        is_edited = any(is_written(it) and root_of(it) in uses for it in found.reads)
        if is_edited and found.stays_sharded and _has_an_alias(target, found):  # a gather would part the two
            if not _can_gather_after(target):
                raise CannotShard(target, f"`{text(target)}` is edited in place, and has another name")
            return _read(target)
        if elsewhere or has_many_gathers:
            return _read(target)
        return (
            found if found.stays_sharded else replace(found, gathers=min(found.gathers, found.reads, key=len))
        )

    def _value(self, node: ast.expr) -> Uses:
        found = self._use(node)
        return replace(found, path=found.path | {node}) if found.stays_sharded else found

    def _through(self, node: ast.expr, result: ast.expr) -> Uses:
        """Follows `result`, which is computed from `node`. If it reaches no model or loss, gathers `node`."""
        found = self._value(result)
        return found if found.stays_sharded or not found.reads else _read(node)

    def _use(self, node: ast.expr) -> Uses:
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return _read(node)
        match outer := parent(node):
            case ast.Attribute() if is_load(outer):
                return self._member(node, outer)
            case ast.Subscript(value=value) if value is node:
                return self._item(node, outer)
            case ast.BinOp(
                left=left, op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right=ast.Constant()
            ):
                return self._through(node, outer) if left is node else _read(node)
            case ast.Assign(targets=targets):
                return self._assigned(node, targets)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                match parent(outer):
                    case ast.Assign(targets=[ast.Tuple(elts=targets)]) if _are_pairs(items, targets):
                        return self._assigned(node, [targets[items.index(node)]])
                return self._through(node, outer)
            case ast.Dict(values=values) if node in values:
                return self._through(node, outer)
            case ast.IfExp(test=test) if test is not node:
                return self._value(outer)
            case ast.ListComp(elt=item) | ast.DictComp(value=item) if item is node:
                return self._through(node, outer)
            case ast.GeneratorExp() if _is_taken_whole(outer):
                return self._through(node, call_taking(outer) or outer)
            case ast.For() | ast.comprehension() if outer.iter is node:
                return self._iterated(node, outer.target)
            case ast.Return() if self._calls:
                caller = self._calls.pop()
                try:
                    return self._value(caller)
                finally:
                    self._calls.append(caller)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]) | ast.Expr():
                return Uses()
            case ast.Compare(left=key, ops=[ast.In() | ast.NotIn()]) if string(key) is not None:
                return Uses()
        call = call_taking(outer if isinstance(outer, ast.Starred) else node)
        return self._passed(node, call) if call else _read(node)

    def _assigned(self, node: ast.expr, targets: list[ast.expr]) -> Uses:
        if all(_is_own_field(target, node) for target in targets):
            return Uses()
        try:
            return _all(map(self._stored, targets))
        except CannotShard:
            return _read(node)

    def _member(self, node: ast.expr, member: ast.Attribute) -> Uses:
        call = call_of(member)
        if member.attr in _MEASURES:
            return Uses()
        if call and member.attr in ("items", "values"):
            match loop := parent(call):
                case ast.For(target=target) | ast.comprehension(target=target) if loop.iter is call:
                    is_pair = member.attr == "items" and isinstance(target, ast.Tuple)
                    return self._iterated(node, target.elts[-1] if is_pair else target)  # type: ignore[attr-defined]
        if call and member.attr in _MOVES:
            found = self._value(call)
            if found.stays_sharded or all(map(is_occasional, found.reads)):
                return replace(found, moved=found.reads)
            return Uses(frozenset([call]), found.reads, found.reads)
        if call and (member.attr in _CASTS or member.attr in ("get", "pop") or _is_class_index(call)):
            return self._value(call)
        if call and (member.attr in _RESHAPES or _keeps_the_batch_dimension(call)):
            return self._through(node, call)
        return self._through(node, member) if member.attr in ("data", "logits") else _read(node)

    def _item(self, node: ast.expr, item: ast.Subscript) -> Uses:
        is_field = string(item.slice) is not None or _is_key(item.slice, node)
        if not is_load(item):
            return Uses() if is_field and not isinstance(parent(item), ast.AugAssign) else _read(node)
        if is_field or isinstance(item.slice, ast.Constant):  # `x[0]` of a tensor gathers by itself
            return self._value(item)
        return self._through(node, item) if text(item.slice).lstrip("(").startswith(":,") else _read(node)

    def _iterated(self, node: ast.expr, target: ast.expr) -> Uses:
        items = map(parent, scopes.uses(target)) if isinstance(target, ast.Name) else ()
        if any(isinstance(it, ast.Subscript) and same(it.value, node) for it in items):  # over its keys
            return Uses()
        try:
            found = self._stored(target)
        except CannotShard:
            return _read(node)
        return found if found.stays_sharded or found.moved or not found.reads else _read(node)

    def _passed(self, node: ast.expr, call: ast.Call) -> Uses:
        project, name = self._project, last_name(call.func)
        if is_support_call(project, call):
            if name in ("run", "run_apart"):
                return Uses(models=frozenset([call]))
            if name == "loss" and node in call.args[1:3]:
                return Uses(losses=frozenset([call]))
            return Uses() if name == "gather" else _read(node)
        if name == "len" or (
            name == "isinstance" and re.fullmatch(r"\W*((list|tuple|dict)\W*)+", text(call.args[-1]))
        ):
            return Uses()
        if call in self._losses and node is call.args[1]:
            return Uses(losses=frozenset([call]))
        if self._finds_losses and call.args[:1] == [node] and is_loss(project, call):
            return Uses(losses=frozenset([call]))
        if is_variable(project, call):
            return self._through(node, call)
        if is_model(project, call):
            return _read(node) if self._finds_losses else Uses(models=frozenset([call]))
        return self._entered(node, call)

    def _entered(self, node: ast.expr, call: ast.Call) -> Uses:
        """Follows an argument into the project's own function. Gathers it if it reaches no model there."""
        project = self._project
        parameters, targets = project.calls.receivers(node, call), project.calls.targets(call)
        is_known = all(isinstance(it, Function | Instance) for it in project.infer(call.func))
        are_plain = all(isinstance(it.node, Def) and _is_plain(it.node) for it in targets)
        if not (is_known and are_plain and 0 < len(parameters) == len(targets)) or len(self._calls) > 3:
            return _read(node)
        if any(function_of(call) is it.node for it in targets):
            return _read(node)
        self._calls.append(call)
        try:
            found = _all(map(self._stored, parameters))
        except CannotShard:
            return _read(node)
        finally:
            self._calls.pop()
        return found if found.stays_sharded else _read(node)


def is_occasional(node: ast.AST) -> bool:
    """Whether code runs for some batches only, as under `if step % 100 == 0` but not `if use_cuda`."""
    loop = next((it for it in ancestors(node) if isinstance(it, ast.For | ast.While | Def)), None)
    if (
        isinstance(node, ast.Name)
        and is_load(node)
        and all(_has_ended(it, node) for it in scopes.bindings(node))
    ):
        return True
    tests = (test for test, _ in conditions(node) if loop is None or inside(test, loop))
    return any(not re.search("cuda|gpu|device", text(test), re.I) for test in tests)


def _has_ended(binding: ast.AST, use: ast.AST) -> bool:
    loop = enclosing(binding, ast.For)
    return loop is not None and not inside(use, loop)


def is_variable(project: Project, call: ast.AST) -> bool:
    """Whether this is a plain `Variable(x)`. It must be removed, since it accepts only real tensors."""
    if not (isinstance(call, ast.Call) and last_name(call.func) == "Variable" and call.args):
        return False
    return VARIABLE in project.names(call.func) and all(is_constant(it, False) for it in arguments(call)[1:])


def is_loss(project: Project, call: ast.Call) -> bool:
    """Whether a call may be to one of torch's losses. The helper decides again at run time."""
    if len(call.args) != 2 or any(isinstance(it, ast.Starred) for it in call.args):
        return False
    names = (getattr(value, "name", "") for value in project.infer(call.func))
    return any(name.startswith("torch.nn.") and torch_api.is_loss(name) for name in names)


def is_model(project: Project, call: ast.Call) -> bool:
    """Whether this may call a wrapped model. If it does not, `ddp.run` gathers the batch at run time."""
    function = call.func
    model = function.value if isinstance(function, ast.Attribute) and function.attr == "forward" else function
    if not isinstance(root_of(model), ast.Name) or any(isinstance(it, ast.Call) for it in ast.walk(model)):
        return False
    values = project.infer(model)
    is_guessed = (not values or UNKNOWN in values) and bool(_LIKE_A_MODEL.search(last_name(model)))
    return is_guessed or any(map(project.classes.is_wrapper, values))


def _is_plain(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    known = ("staticmethod", "classmethod", "no_grad", "inference_mode", "autocast")
    is_generator = any(isinstance(it, ast.Yield | ast.YieldFrom) for it in ast.walk(function))
    return not is_generator and all(
        last_name(getattr(it, "func", it)) in known for it in function.decorator_list
    )


def _keeps_the_batch_dimension(call: ast.Call) -> bool:
    name, values = last_name(call.func), [getattr(it, "value", None) for it in arguments(call)]
    if name not in _ALONG_DIMENSIONS or not values or not all(type(it) is int for it in values):
        return False
    return values[0] == 0 if name == "permute" else 0 not in values


def _is_class_index(call: ast.Call) -> bool:
    """Whether this is `scores.argmax(1)`, which is cheaper to gather than the scores."""
    return last_name(call.func) == "argmax" and _keeps_the_batch_dimension(call)


def _is_key(index: ast.expr, fields: ast.expr) -> bool:
    """`k` in `for k in batch: batch[k]`."""
    loops = map(parent, scopes.bindings(index)) if isinstance(index, ast.Name) else ()
    return any(
        same(root_of(it.iter), root_of(fields)) for it in loops if isinstance(it, ast.For | ast.comprehension)
    )


def _is_own_field(target: ast.expr, value: ast.expr) -> bool:
    """Whether this is `batch[k] = batch[k].cuda()`, which makes no new variable to follow."""
    return isinstance(target, ast.Subscript) and text(value).startswith(f"{text(target)}.")


def _are_pairs(values: list[ast.expr], targets: list[ast.expr]) -> bool:
    return len(values) == len(targets) and not any(isinstance(it, ast.Starred) for it in (*values, *targets))


def _is_taken_whole(items: ast.GeneratorExp) -> bool:
    call, outer = call_taking(items), parent(items)
    is_unpacked = isinstance(outer, ast.Assign) and isinstance(outer.targets[0], ast.Tuple)
    return is_unpacked or (call is not None and text(call.func) in ("tuple", "list"))


def _is_shared(target: ast.Name | ast.arg) -> bool:
    function = function_of(target)
    statements = (it for it in getattr(function, "body", []) if isinstance(it, ast.Global | ast.Nonlocal))
    return isinstance(function, Def) and any(getattr(target, "id", "") in it.names for it in statements)


def _has_an_alias(target: ast.Name | ast.arg, uses: Uses) -> bool:
    """Whether a variable is made from another one, or another from it."""
    source = assigned_value(target)
    names = {text(it) for it in (*uses.path, source and root_of(source)) if isinstance(it, ast.Name)}
    return len(names) > 1


def _may_run_on_one_rank(use: ast.Name, target: ast.AST) -> bool:
    on_one_rank = any("rank()" in text(test) for test, _ in conditions(use))
    return on_one_rank or function_of(use) is not function_of(target)


def _can_gather_after(target: ast.Name | ast.arg) -> bool:
    holder = next(it for it in ancestors(target) if isinstance(it, ast.stmt | Comprehension))
    return isinstance(holder, ast.For | ast.Assign)

"""Follows a tensor, or a collection of tensors or layers, to the operations that need it on the GPU.

mask = self.mask.float()
return x * mask    # mixes it with `x`, which is on the replica's GPU
"""

import ast
import re
from collections.abc import Callable, Iterable
from itertools import islice

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import class_of, is_constructor, own_attribute
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Made, Tensor
from codemods.analysis.pytorch.device_moves import is_device_aware, is_moved_back
from codemods.analysis.pytorch.device_sources import Calls, is_independently_on_replica
from codemods.analysis.pytorch.replica_tensors import REARRANGING
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Comprehension,
    Def,
    arguments,
    call_of,
    call_taking,
    decorated,
    function_of,
    is_load,
    last_name,
    parent,
    string,
    targets_of,
)

Columns = tuple[int | str, ...]
"""The indices and keys under which the value sits in nested tuples and dicts."""

_ANY_DEVICE = torch_api.words(
    """copy_ new_tensor expand_as view_as reshape_as resize_as_ resize_ fill_ view reshape expand repeat split
    is_tensor numel"""
)
"""Methods that accept an argument from any device."""
_OPTIONS = torch_api.words("groups stride padding dilation dim eps size scale_factor kernel_size")
_TAKE_COUNTS = torch_api.words("multinomial topk kthvalue chunk narrow roll one_hot tril triu")
"""Functions whose arguments after the first are numbers."""
_HOST_ONLY = ("pack_padded_sequence", "tensor_split")
_HAND_ON = torch_api.words(
    """collections.OrderedDict copy.copy copy.deepcopy itertools.chain itertools.chain.from_iterable
    itertools.cycle itertools.islice filter"""
)
_APPLY = torch_api.words("functools.reduce map")
_LOSS = re.compile(r"loss|crit", re.IGNORECASE)
_MIXTURES = ast.List | ast.Dict | ast.IfExp | ast.BoolOp
_MAX_STEPS = 400
"""The search is breadth-first. Paths longer than this are mostly ones that no run takes."""


class Flow:
    """Follows values through variables, operations and calls, until they change device or leave torch."""

    def __init__(
        self,
        project: Project,
        starts: Iterable[ast.expr],
        on_host: bool = False,
        makes_on_same_device: Callable[[ast.Call], bool] = lambda call: False,
        entered: Calls = (),
    ) -> None:
        """`makes_on_same_device` says which calls put their result on the values' device."""
        self._project, self._on_host, self._makes_on_same_device = project, on_host, makes_on_same_device
        self._queue: list[tuple[ast.expr, Columns, Calls]] = []
        self._seen: set[tuple[ast.AST, Calls]] = set()
        self._aliases: set[tuple[ast.AST, Calls]] = set()
        self._is_alias = True
        """Whether the current node holds the value and nothing else. `_aliases` has all such nodes."""
        self._call_stack = entered
        """The calls that have passed the value to the current node."""
        self.gpu_operations: list[ast.expr] = []
        """The operations that need it on the replica's GPU."""
        self.operands: list[ast.expr] = []
        """The other tensors in those operations. Indices are left out, since they may be on the CPU."""
        self.returns: list[ast.Return] = []
        """Where `forward` returns it."""
        self.calls: list[ast.Call] = []
        """Where it, or an item or method of it that torch does not define, is called."""
        self.needs_host = False
        """Whether it goes to NumPy, or to something else that takes only CPU tensors."""
        for start in starts:
            self._follow(start, ())
        for node, columns, calls in islice(self._queue, len(self._queue) + _MAX_STEPS):
            self._call_stack, self._is_alias = calls, (node, calls) in self._aliases
            self._step(node, columns)

    @property
    def needs_replica_device(self) -> bool:
        """Whether it must be on the replica's GPU. A returned tensor may be on any GPU, but not the CPU."""
        return bool(self.gpu_operations or (self.returns and self._on_host))

    def _follow(self, node: ast.expr, columns: Columns = ()) -> None:
        if (node, self._call_stack) not in self._seen:
            self._seen.add((node, self._call_stack))
            self._queue.append((node, columns, self._call_stack))
            if self._is_alias and not columns and not isinstance(node, _MIXTURES):
                self._aliases.add((node, self._call_stack))

    def _step(self, node: ast.expr, columns: Columns) -> None:
        if self._on_host and self._is_scalar(node):
            return
        if call := call_of(node):
            self.calls.append(call)
            return
        if call := call_taking(node):
            self._passed(node, call, columns)
            return
        match outer := parent(node):
            case ast.Attribute():
                self._member(outer, columns)
            case ast.Subscript(value=value, slice=index) if is_load(outer):
                if value is node:
                    if not _is_other_key(index, columns):
                        self._combine(outer, [index])
                elif not self._on_host:  # an index may stay on the CPU
                    self._record_mixing(outer, [value])
            case ast.Compare(ops=[ast.Is() | ast.IsNot() | ast.In() | ast.NotIn()]):
                pass
            case ast.BinOp(left=left, right=right) | ast.Compare(left=left, comparators=[right]):
                self._combine(outer, [right if left is node else left])
            case ast.AugAssign(target=target, value=value):
                others = [value] if target is node else self._before(target)
                if not self._record_mixing(node, others):
                    self._bind(target, ())
            case ast.Tuple(elts=items):
                self._follow(outer, (items.index(node), *columns))
            case ast.Dict(keys=keys, values=values) if node in values:
                key = string(keys[values.index(node)])
                self._follow(outer, columns if key is None else (key, *columns))
            case ast.IfExp(test=test) if test is node:
                pass
            case ast.List() | ast.Dict() | ast.Starred() | ast.IfExp() | ast.BoolOp() | ast.UnaryOp():
                self._follow(outer, columns)
            case ast.For(target=target) | ast.comprehension(target=target) if outer.iter is node:
                self._bind(target, columns)
            case ast.Return():
                self._returned(outer, columns)
            case _ if isinstance(outer, Comprehension):
                self._follow(outer, columns)
            case _:
                for target in targets_of(node):
                    self._bind(target, columns)

    def _is_layer(self, node: ast.expr) -> bool:
        return any(map(self._project.classes.is_layer, self._project.infer(node)))

    def _is_scalar(self, node: ast.expr) -> bool:
        """Whether a node is a 0-dim tensor, which torch accepts from the CPU beside any device."""
        return all(
            isinstance(value, Tensor) and value.shape == "scalar" for value in self._project.infer(node)
        )

    @staticmethod
    def _before(target: ast.expr) -> list[ast.expr]:
        if isinstance(target, ast.Name):
            return [use for use in scopes.bindings(target) if isinstance(use, ast.Name)] or [target]
        return [target]

    def _record_mixing(self, operation: ast.expr, others: Iterable[ast.expr]) -> bool:
        """Whether another operand is on the replica's GPU. If so, the operation is recorded."""
        on_replica = [
            other
            for other in others
            if is_independently_on_replica(self._project, other, self._call_stack, self._shares_device)
        ]
        if on_replica and not is_device_aware(operation):
            self.gpu_operations.append(operation)
            self.operands += [other for other in on_replica if other is not getattr(operation, "slice", None)]
        return bool(on_replica)

    def _shares_device(self, node: ast.AST) -> bool:
        """Whether an expression holds the value itself, or is made on its device."""
        if (
            isinstance(node, ast.Name)
            and len(scopes.bindings(node)) > 1
            and last_name(parent(node)) != "device"
        ):
            return False  # it may also hold another tensor
        frames = (self._call_stack[:depth] for depth in range(len(self._call_stack) + 1))
        is_alias = any((node, calls) in self._aliases for calls in frames)
        return is_alias or (isinstance(node, ast.Call) and self._makes_on_same_device(node))

    def _combine(self, operation: ast.expr, others: list[ast.expr]) -> None:
        self.needs_host |= any(isinstance(it, ast.Call) and last_name(it.func) == "cpu" for it in others)
        if not self._record_mixing(operation, others):
            self._follow(operation)

    def _member(self, member: ast.Attribute, columns: Columns) -> None:
        name, call = member.attr, call_of(member)
        self.needs_host |= name == "numpy"
        if name in torch_api.METADATA or name in torch_api.READOUTS or name in ("cpu", "keys"):
            return
        if name == "type" and call and not arguments(call):
            return  # the name of its type
        if self._on_host and name == "squeeze" and call and not arguments(call):
            return  # it may have no dimensions left
        if call is None:
            self._follow(member)
        elif name in ("items", "values"):
            inner = columns[1:] if columns and isinstance(columns[0], str) else columns
            self._follow(call, (1, *inner) if name == "items" else inner)
        elif name == "forward" or self._project.calls.targets(call) or self._is_layer(member):
            self.calls.append(call)
        elif not torch_api.moves(name, call):
            takes_no_tensor = name in _ANY_DEVICE or name in _TAKE_COUNTS or name in ("get", "to", "type")
            self._combine(call, [] if takes_no_tensor else arguments(call))

    def _passed(self, node: ast.expr, call: ast.Call, columns: Columns) -> None:
        project, name = self._project, last_name(call.func)
        callees, external = project.infer(call.func), project.names(call.func)
        others = [it for it in arguments(call) if it not in (node, parent(node)) and not _is_option(it, call)]
        if _is_option(node, call):
            return
        if receivers := project.calls.receivers(node, call):
            self._call_stack += () if call in self._call_stack else (call,)
            for parameter in receivers:
                self._read(scopes.uses(parameter), columns)
        elif (name in REARRANGING and isinstance(call.func, ast.Name)) or external & _HAND_ON:
            added = (
                (call.args.index(node),)
                if name == "zip" and node in call.args
                else (1,) * (name == "enumerate")
            )
            self._is_alias = False
            self._follow(call, (*added, *columns))
        elif external & _APPLY:
            is_library_function = bool(call.args) and bool(project.names(call.args[0]))
            self.calls += [] if is_library_function else [call]
            self._record_mixing(call, others)
        elif name in _HOST_ONLY or any(known.startswith("numpy.") for known in external):
            self.needs_host = True
        elif (
            name in _ANY_DEVICE
            or name in torch_api.MOVES
            or any(word.arg == "device" for word in call.keywords)
        ):
            return
        elif any(
            isinstance(v, Made) and torch_api.is_layer(v.name) and torch_api.has_weights(v.name)
            for v in callees
        ):
            if not self._record_mixing(call, others) and not is_device_aware(call):
                self.gpu_operations.append(call)
        elif name in ("append", "extend", "insert") and isinstance(call.func, ast.Attribute):
            holder, self._is_alias = call.func.value, False
            for target in scopes.bindings(holder) if isinstance(holder, ast.Name) else [holder]:
                if isinstance(target, ast.expr):
                    self._bind(target, columns)
        elif name in torch_api.FACTORIES - {"tensor", "as_tensor"}:
            return
        elif any(known.startswith("torch.") for known in external) or any(
            map(project.classes.is_layer, callees)
        ):
            self._combine(call, [*others, *self._siblings(node)])
        elif isinstance(call.func, ast.Attribute) and not external:
            if not own_attribute(call.func):
                self._record_mixing(call, [call.func.value])
            elif not self._on_host or _LOSS.search(name):  # an unknown layer may want lengths on the CPU
                self._record_mixing(call, others)

    def _siblings(self, node: ast.expr) -> list[ast.expr]:
        """The other items of a list such as the one that `torch.cat` is given."""
        if isinstance(node, ast.List | ast.Tuple):
            return [item for item in node.elts if (item, self._call_stack) not in self._seen]
        return []

    def _bind(self, target: ast.expr, columns: Columns) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            first = columns[0] if columns else None
            known = target.elts[first : first + 1] if isinstance(first, int) else []
            for item in known or target.elts:
                self._bind(item, columns[1:])
        elif isinstance(target, ast.Starred):
            self._bind(target.value, ())
        else:
            self._read(self._project.containers.reads(target), columns)

    def _read(self, reads: Iterable[ast.expr], columns: Columns) -> None:
        reads = list(reads)
        if not any(map(is_moved_back, reads)):
            for read in reads:
                self._follow(read, columns)

    def _returned(self, statement: ast.Return, columns: Columns) -> None:
        function = function_of(statement)
        assert isinstance(function, Def)
        entered, self._call_stack = self._call_stack, ()
        if entered and any(target.node is function for target in self._project.calls.targets(entered[-1])):
            self._call_stack = entered[:-1]
            self._follow(entered[-1], columns)
        elif function.name == "forward" and class_of(function) in self._project.classes.modules:
            self.returns += [] if is_device_aware(statement) else [statement]
        elif decorated(function, "property") and (cls := class_of(function)):
            for read in filter(is_load, self._project.classes.family_accesses(cls, function.name)):
                self._follow(read, columns)
        else:
            for call in self._project.calls.calls_of(function):
                if not is_constructor(function_of(call)):  # that is another tensor, made before any replica
                    self._follow(call, columns)


def _is_other_key(index: ast.expr, columns: Columns) -> bool:
    key = string(index)
    return key is not None and bool(columns) and isinstance(columns[0], str) and columns[0] != key


def _is_option(node: ast.expr, call: ast.Call) -> bool:
    """Whether an argument is a size or the like, which torch reads as a number."""
    name = last_name(call.func)
    tensors = 3 if name.startswith("conv") else 1 if name in _TAKE_COUNTS else len(call.args)
    return node in call.args[tensors:] or getattr(parent(node), "arg", "") in _OPTIONS

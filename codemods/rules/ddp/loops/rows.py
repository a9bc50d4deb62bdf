"""Which expressions of a training loop can work on one rank's samples, because they treat each by itself."""

import ast
from collections.abc import Iterator, Sequence
from enum import IntEnum

from codemods.analysis import scopes
from codemods.analysis.project import Project
from codemods.analysis.source import start
from codemods.analysis.syntax import (
    Comprehension,
    arguments,
    assigned_value,
    call_of,
    inside,
    is_constant,
    is_load,
    last_name,
    parent,
    root_of,
    same,
    statement_of,
    string,
    within,
)
from codemods.analysis.torch_api import VARIABLE, words
from codemods.analysis.values import Container, Plain, Row

_CONVERSIONS = words(
    """to cuda cpu float double half bfloat16 long int bool type contiguous clone detach
    sigmoid tanh relu abs exp log"""
)
_ALONG_A_DIMENSION = words("softmax log_softmax flatten squeeze unsqueeze transpose")
_RESHAPES = words("view reshape")
_PLAIN = ("number", "string", "none")


class Kind(IntEnum):
    """Ordered so that the greater of two kinds holds for both."""

    BATCH = 1  # as the loader yields it, perhaps a tuple or a dict
    SAMPLES = 2  # a row for each sample
    BLOCKS = 3  # several rows for each sample
    OUTPUTS = 4  # as the model returns them
    RESULTS = 5  # made from those


_PARTS: dict[Kind | None, Kind] = {Kind.BATCH: Kind.SAMPLES, Kind.OUTPUTS: Kind.RESULTS}


def integer(node: ast.AST | None) -> int | None:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) and (size := integer(node.operand)):
        return -size
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int else None


def dimension_read(node: ast.expr) -> int | None:
    """`1` if `node` stands in `node.size(1)`, `node.size()[1]` or `node.shape[1]`."""
    outer = parent(node)
    if not isinstance(outer, ast.Attribute) or outer.attr not in ("size", "shape"):
        return None
    call = call_of(outer)
    item = parent(call or outer)
    if call and arguments(call):
        return integer(arguments(call)[0])
    return integer(item.slice) if isinstance(item, ast.Subscript) else None


def is_same_on_every_rank(node: ast.expr) -> bool:
    """Whether only a property of a tensor is read that its number of samples does not touch."""
    return last_name(parent(node)) in ("device", "dtype", "ndim", "dim") or (dimension_read(node) or 0) > 0


class Rows:
    def __init__(self, project: Project, loop: ast.For, batch: ast.expr) -> None:
        self._project, self._loop, self._batch = project, loop, batch
        self.model_call: ast.Call | None = None
        self.is_sharded_already = False
        self.variables: dict[ast.AST, Kind] = {}
        """The bindings that hold one rank's samples."""
        self.understood: set[ast.AST] = set()
        """Every node of the expressions that work on them."""

    def keep_up_to(self, last: ast.AST) -> None:
        """Follows the batch through the assignments in front of a node."""
        for name in within(self._loop, ast.Name):
            if isinstance(name.ctx, ast.Store) and start(name) < start(last):
                kind, value = self._bound(name)
                if kind:
                    self.understand(*filter(None, [value]))
                    self.variables[name] = kind

    def understand(self, *nodes: ast.expr) -> None:
        pending: list[ast.AST] = [node for node in nodes if self.kind(node)]
        for node in pending:
            self.understood.add(node)
            if node is self.model_call:  # a number that it is given must be the whole batch's
                pending += (part for part in arguments(self.model_call) if self.kind(part))
            else:
                pending += ast.iter_child_nodes(node)

    def other_reads(self) -> Iterator[ast.Name]:
        reads = (use for name in self.variables if isinstance(name, ast.Name) for use in scopes.uses(name))
        yield from (use for use in sorted(set(reads), key=start) if use not in self.understood)

    def field_around(self, node: ast.expr) -> ast.expr:
        """`batch["label"]` for its `batch`."""
        outer = parent(node)
        if isinstance(outer, ast.Subscript) and outer.value is node and is_load(outer):
            is_sure = string(outer.slice) is not None or self.kind(node) == Kind.BATCH
            return self.field_around(outer) if is_sure and self._field(outer) else node
        return node

    def _bound(self, name: ast.Name) -> tuple[Kind | None, ast.expr | None]:
        whole: ast.AST = name
        while isinstance(parent(whole), ast.Tuple | ast.List) and whole is not self._batch:
            whole = parent(whole)
        if whole is self._batch:
            return Kind.BATCH if name is whole else Kind.SAMPLES, None
        if value := assigned_value(name):
            return self.kind(value), value
        if whole is not name and (value := assigned_value(whole)):
            return _PARTS.get(self.kind(value)), value
        return None, None

    def kind(self, node: ast.expr) -> Kind | None:
        match node:
            case ast.Name():
                kinds = [self._of_binding(binding, node) for binding in scopes.bindings(node)]
                return max(filter(None, kinds)) if kinds and all(kinds) else None
            case ast.Call() if node is self.model_call:
                return Kind.OUTPUTS
            case ast.Call(func=ast.Name(id="tuple" | "list"), args=[ast.GeneratorExp() as fields]):
                return self._of_mapped(fields, fields.elt)
            case ast.Call():
                return self._of_call(node)
            case ast.Attribute(attr="data" | "logits"):
                return self._of_tensor(node.value)
            case ast.Subscript():
                return self._field(node) or (self._of_tensor(node.value) if self._keeps_rows(node) else None)
            case ast.BinOp(left=left, right=right) if not isinstance(node.op, ast.MatMult):
                for tensor, number in ((left, right), (right, left)):
                    if self.is_plain(number) and self._are_shared([number]):
                        return self._of_tensor(tensor)
            case ast.ListComp(elt=item) | ast.DictComp(value=item):
                return self._of_mapped(node, item)
        return None

    def is_plain(self, node: ast.expr) -> bool:
        """Whether an argument is a number, a string or None."""
        values = self._project.infer(node)
        return bool(values) and all(isinstance(it, Plain) and it.kind in _PLAIN for it in values)

    def _of_binding(self, binding: ast.AST, use: ast.Name) -> Kind | None:
        generator = parent(binding) if not isinstance(parent(binding), ast.Tuple) else parent(parent(binding))
        if isinstance(generator, ast.comprehension):
            return Kind.SAMPLES if self._is_over_fields(generator) else None
        is_header = inside(binding, self._loop.target)
        is_earlier = is_header or start(statement_of(binding)) < start(statement_of(use))
        is_current = is_earlier and inside(use, self._loop)
        return self.variables.get(binding) if is_current else None

    def _of_mapped(self, node: Comprehension, item: ast.expr) -> Kind | None:
        first, *others = node.generators
        is_mapped = not (others or first.ifs) and self._is_over_fields(first)
        return Kind.BATCH if is_mapped and self.kind(item) == Kind.SAMPLES else None

    def _is_over_fields(self, generator: ast.comprehension) -> bool:
        match generator.iter:
            case ast.Call(func=ast.Attribute(value=fields, attr="items")) | (ast.Name() as fields):
                return self.kind(fields) == Kind.BATCH
        return False

    def _of_tensor(self, node: ast.expr) -> Kind | None:
        kind = self.kind(node)
        return _PARTS.get(kind, kind)

    def _field(self, node: ast.Subscript) -> Kind | None:
        """`x[0]` is a field only where `x` is no tensor."""
        kind = self.kind(node.value)
        if string(node.slice) is not None:
            return _PARTS.get(kind, kind)
        if kind == Kind.OUTPUTS and not self.is_sharded_already:
            values = self._project.infer(node.value)
            if not values or not all(isinstance(value, Container | Row) for value in values):
                return None
        if kind == Kind.BATCH and self._is_used_as_tensor(node.value):
            return None
        return _PARTS.get(kind) if integer(node.slice) is not None else None

    def _is_used_as_tensor(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Name):
            return False
        made = (it for it in scopes.bindings(node) if isinstance(it, ast.Name))
        takers = (parent(use) for binding in made for use in scopes.uses(binding))
        return any(
            isinstance(it, ast.Attribute | ast.BinOp | ast.keyword)
            or (isinstance(it, ast.Call) and last_name(it.func) not in ("len", "whole", "sized"))
            for it in takers
        )

    def _keeps_rows(self, node: ast.Subscript) -> bool:
        first, *rest = node.slice.elts or [node] if isinstance(node.slice, ast.Tuple) else [node.slice]
        is_whole = isinstance(first, ast.Slice) and not (first.lower or first.upper or first.step)
        simple = (isinstance(it, ast.Slice | ast.Constant) or integer(it) is not None for it in rest)
        return is_whole and all(simple) and self._are_shared(rest)

    def _of_call(self, call: ast.Call) -> Kind | None:
        names, name, rest = self._project.names(call.func), last_name(call.func), arguments(call)
        if any(it.startswith("torch.") and "()" not in it for it in names) and call.args:
            subject, rest = rest[0], rest[1:]
            if VARIABLE in names and all(is_constant(it, False) for it in rest):
                name = "detach"
        elif isinstance(call.func, ast.Attribute):
            subject = call.func.value
        else:
            return None
        kind = self._of_tensor(subject)
        if not kind:
            return None
        if len(rest) == 1 and isinstance(rest[0], ast.Tuple | ast.List):
            rest = rest[0].elts
        if name in _RESHAPES and rest and self._are_shared(rest[1:], from_the_end=True):
            if integer(rest[0]) == -1:
                return max(kind, Kind.BLOCKS)
            sized = root_of(rest[0])
            is_own = (
                isinstance(sized, ast.Name) and dimension_read(sized) == 0 and same(sized, root_of(subject))
            )
            return kind if is_own else None
        if name == "permute":
            return kind if rest and is_constant(rest[0], 0) else None
        if name in _ALONG_A_DIMENSION:
            dimensions = [integer(it) or 0 for it in rest]
            last = -1 if name.endswith("squeeze") else None
            return kind if rest and all(it > 0 or it == last for it in dimensions) else None
        return kind if name in _CONVERSIONS and self._are_shared(rest) else None

    def _are_shared(self, nodes: Sequence[ast.expr], from_the_end: bool = False) -> bool:
        """Whether these arguments leave out the samples, apart from the sizes of their other dimensions."""
        names = (name for node in nodes for name in ast.walk(node) if isinstance(name, ast.Name))
        reads = (it for it in names if self.kind(it) or self.variables.keys() & scopes.bindings(it))
        return all(is_same_on_every_rank(it) or (from_the_end and dimension_read(it)) for it in reads)

"""Which expressions in `forward` are tensors on the replica's GPU.

def forward(self, x):
    return self.conv(x) + torch.ones(3)    # `self.conv(x)` is, and `torch.ones(3)` is not
"""

import ast
import re
from functools import cache, partial

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import class_of, is_self, own_attribute
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Plain, Tensor
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import (
    Def,
    ancestors,
    arguments,
    assigned_value,
    call_of,
    call_taking,
    function_of,
    guards,
    is_constant,
    keyword,
    last_name,
    parent,
    root_of,
    targets_of,
    within,
)

REARRANGING = torch_api.words("zip enumerate list tuple reversed sorted iter next sum dict OrderedDict")
"""Built-ins whose result holds what they were given."""
_PLAIN_TYPE = re.compile(
    r"(?=.*(int|float|bool|str))(\W|int|float|bool|str|None|Optional|Union|[Tt]uple|[Ll]ist|Sequence)+"
)
_TAKE_SIZES = torch_api.words("range arange view reshape expand repeat zeros ones empty eye rand randn")
_ONLY_TENSORS_HAVE = torch_api.words(
    "size dim view unsqueeze permute contiguous float long detach device is_cuda expand new_zeros type_as"
)


class ReplicaTensors:
    """The cached search behind `is_on_replica_device`."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._known: dict[ast.AST, bool] = {}
        self.sources = cache(partial(_sources, project))

    def holds_for(self, node: ast.AST) -> bool:
        seen: set[ast.AST] = set()
        if self._search(node, seen):
            return True
        if not any(map(self._known.get, seen)):  # none of these leads to a replica's tensor
            self._known.update(dict.fromkeys(seen, False))
        return False

    def _search(self, node: ast.AST, seen: set[ast.AST]) -> bool:
        if node in self._known or node in seen:
            return self._known.get(node, False)
        seen.add(node)
        sources = self.sources(node)
        if isinstance(sources, bool):
            self._known[node] = sources
        elif any(self._search(source, seen) for source in sources):
            self._known[node] = not self._is_counter(node)
        return self._known.get(node, False)

    def _is_counter(self, node: ast.AST) -> bool:
        """Whether a loop variable is the index from `enumerate`, and not the tensor beside it."""
        is_unpacked = isinstance(parent(node), ast.Tuple) and isinstance(
            getattr(node, "ctx", None), ast.Store
        )
        return is_unpacked and all(isinstance(value, Plain) for value in self._project.infer(node))


def is_on_replica_device(project: Project, node: ast.AST) -> bool:
    """Whether an expression is computed from the replica's inputs, parameters or buffers."""
    return project.fact(ReplicaTensors).holds_for(node)


def _sources(project: Project, node: ast.AST) -> bool | list[ast.AST]:
    """Whether an expression is on the replica's GPU, or else the expressions that decide it."""
    match node:
        case ast.arg():
            return _parameter_sources(project, node)
        case ast.Name(ctx=ast.Load()):
            return [binding for binding in scopes.bindings(node) if function_of(binding)]
        case ast.Name() | ast.Tuple(ctx=ast.Store()):
            return _assigned_sources(node)
        case ast.Attribute(attr="data" | "T" | "grad"):
            return [node.value]
        case ast.Attribute(attr=name) if name not in torch_api.METADATA and is_self(root_of(node)):
            return any(isinstance(value, Tensor) and _is_registered(value) for value in project.infer(node))
        case ast.Subscript(value=value) | ast.Starred(value=value) | ast.UnaryOp(operand=value):
            return [value]
        case ast.ListComp(elt=value) | ast.GeneratorExp(elt=value):
            return [value]
        case ast.BinOp(left=left, right=right) | ast.IfExp(body=left, orelse=right):
            return [left, right]
        case ast.Compare(left=left, comparators=[right]):
            return [left, right]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [*items]
        case ast.Call():
            return _call_sources(project, node)
    return False


def _is_registered(tensor: Tensor) -> bool:
    return tensor.role == "parameter" or tensor == Tensor()


def _parameter_sources(project: Project, parameter: ast.arg) -> bool | list[ast.AST]:
    function, default = function_of(parameter), scopes.default_of(parameter)
    if parameter.annotation and _PLAIN_TYPE.fullmatch(ast.unparse(parameter.annotation)):
        return False
    is_entry = isinstance(function, Def) and function.name in ("forward", "__call__")
    if function is None or not is_entry or class_of(function) not in project.classes.modules:
        return [*project.calls.passed_to(parameter)[0]]
    if parameter in scopes.parameters(function)[:1] or (
        default is not None and not is_constant(default, None)
    ):
        return False
    return parameter in scopes.parameters(function)[:2] or not _is_size(project, parameter)


def _is_size(project: Project, parameter: ast.arg) -> bool:
    """Whether a parameter, or what it is unpacked into, is used as a size, as in `x.view(n, -1)`."""
    uses: list[ast.expr] = [*scopes.uses(parameter)]
    rows = [row for use in uses for row in targets_of(use) if isinstance(row, ast.Tuple)]
    uses += [use for row in rows for name in row.elts for use in project.containers.reads(name)]
    return any((call := call_taking(use)) and last_name(call.func) in _TAKE_SIZES for use in uses)


def _assigned_sources(target: ast.expr) -> list[ast.AST]:
    if value := assigned_value(target):
        return [value]
    match parent(target):
        case ast.For(iter=source) | ast.comprehension(iter=source):
            return [source]
        case ast.AugAssign(value=value) if isinstance(target, ast.Name):
            return [value, *scopes.bindings(target)]
        case ast.Tuple() as row:
            return [row]
    return []


def _call_sources(project: Project, call: ast.Call) -> bool | list[ast.AST]:
    name, external = last_name(call.func), project.names(call.func)
    if name in torch_api.METADATA or name in torch_api.READOUTS or name == "cpu" or torch_api.cpu_cast(call):
        return False
    if name == "pack_padded_sequence":  # its lengths stay on the CPU
        return [*arguments(call)[:1]]
    if (isinstance(call.func, ast.Attribute) and torch_api.moves(name, call)) or keyword(call, "device"):
        return True
    if any(known.startswith("torch.") and "()" not in known for known in external):
        is_made = name in torch_api.FACTORIES or any(map(torch_api.LEGACY_FACTORY.match, external))
        return any(".cuda." in known for known in external) if is_made else [*arguments(call)]
    if name == "getattr":
        return any(isinstance(value, Tensor) and _is_registered(value) for value in project.infer(call))
    is_built_in = name in REARRANGING and (external or isinstance(call.func, ast.Name))  # not `x.sum(0)`
    if is_built_in or any(map(project.classes.is_layer, project.infer(call.func))):
        return [*arguments(call)]
    if project.calls.targets(call):
        return [*project.calls.results(call)]
    if own_attribute(call.func) or isinstance(call.func, ast.Subscript):
        return [*arguments(call)]
    return [call.func.value] if isinstance(call.func, ast.Attribute) else False


def tensor_on_same_device(project: Project, operands: list[ast.expr], place: ast.expr) -> ast.Name | None:
    """A variable that, at `place`, surely holds a tensor on the same device as one of the operands."""
    queue: list[ast.AST] = [*operands]
    for node in queue:
        is_variable = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        if is_variable and isinstance(node, ast.Name) and _can_give_device(project, node, place, operands):
            return node
        sources = _sources(project, node)
        if not isinstance(sources, bool) and function_of(node) is function_of(place):
            queue += [
                source
                for source in sources
                if source not in queue and not _is_input_of_layer(project, source)
            ]
    return None


def _is_input_of_layer(project: Project, node: ast.AST) -> bool:
    """Whether a node is passed to the project's own code, whose result may be on another device."""
    call = call_taking(node)
    return call is not None and bool(project.calls.targets(call))


def _can_give_device(project: Project, name: ast.Name, place: ast.expr, operands: list[ast.expr]) -> bool:
    if function_of(name) is not function_of(place) or place in ancestors(name):
        return False
    if not scopes.means_the_same_at(name, place) or not is_on_replica_device(project, name):
        return False
    bindings = [binding for binding in scopes.bindings(name) if isinstance(binding, ast.Name | ast.arg)]
    is_optional = any(isinstance(binding, ast.arg) and scopes.default_of(binding) for binding in bindings)
    if any(is_optional or _narrows_type(test, name) for test, _ in {*guards(name)} - {*guards(place)}):
        return False
    return all(_is_surely_tensor(project, binding, operands) for binding in bindings)


def _narrows_type(test: ast.expr, name: ast.Name) -> bool:
    """Whether a test narrows a variable's type, as `x is not None` does and `x.dim() > 2` does not."""
    uses = (use for use in within(test, ast.Name) if use.id == name.id)
    return any(not isinstance(parent(use), ast.Attribute) for use in uses)


def _is_surely_tensor(project: Project, binding: ast.Name | ast.arg, operands: list[ast.expr]) -> bool:
    values = project.infer(binding)
    if all(isinstance(value, Tensor) and not value.on_host and value.shape != "scalar" for value in values):
        return True
    for use in scopes.uses(binding):
        outer, call = parent(use), call_taking(use)
        if isinstance(outer, ast.Attribute) and outer.attr in _ONLY_TENSORS_HAVE:
            return outer.attr != "size" or call_of(outer) is not None
        if isinstance(outer, ast.Subscript) and outer.value is use and _slices_dimensions(outer.slice):
            return True
        if isinstance(outer, ast.BinOp) and ast.List in (type(outer.left), type(outer.right)):
            return False
        if (use in operands or isinstance(outer, ast.BinOp)) and _is_batch(project, binding):
            return True
        if call and call.args[:1] == [use] and _takes_one_tensor(project, call):
            return True
    return False


def _is_batch(project: Project, binding: ast.AST) -> bool:
    """Whether this is the first argument of `forward`, and no other argument is passed to a layer.

    If another one is, the first may be a number.
    """
    function = function_of(binding)
    if not isinstance(function, Def) or function.name != "forward" or binding not in function.args.args[1:2]:
        return False
    calls = (call_taking(use) for other in function.args.args[2:] for use in scopes.uses(other))
    return not any(call and _calls_layer(project, call) for call in calls)


def _calls_layer(project: Project, call: ast.Call) -> bool:
    return all(map(project.classes.is_layer, project.infer(call.func)))


def _slices_dimensions(index: ast.expr) -> bool:
    return isinstance(index, ast.Tuple) and any(isinstance(part, ast.Slice) for part in index.elts)


def _takes_one_tensor(project: Project, call: ast.Call) -> bool:
    if any(name.startswith("torch.nn.functional.") for name in project.names(call.func)):
        return True
    return project.infer(call) == {Tensor("sized")} and _calls_layer(project, call)

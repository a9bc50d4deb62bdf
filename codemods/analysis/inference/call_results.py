"""Infers what a call returns.

nn.Linear(4, 2).cuda()    # the layer
zip(names, net.parameters())    # pairs of a name and a parameter
"""

from __future__ import annotations

import ast
import re
from dataclasses import replace
from itertools import filterfalse
from typing import TYPE_CHECKING, Literal

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import class_around
from codemods.analysis.inference.values import (
    ANYTHING,
    NONE,
    NOTHING,
    NUMBER,
    UNKNOWN,
    Class,
    Container,
    Device,
    External,
    Function,
    Instance,
    Made,
    Plain,
    Row,
    Stream,
    Tensor,
    Value,
    Values,
    one,
)
from codemods.analysis.source import scopes
from codemods.analysis.source.syntax import argument, own_nodes, returned, string, within

if TYPE_CHECKING:
    from codemods.analysis.inference.project import Project

CONTAINER_TYPES: dict[str, Literal["list", "tuple", "dict", "set", "record"]] = {
    "types.SimpleNamespace": "record",
    "list": "list",
    "sorted": "list",
    "tuple": "tuple",
    "set": "set",
    "dict": "dict",
    "collections.OrderedDict": "dict",
    "collections.defaultdict": "dict",
    "collections.deque": "list",
}
_DISTRIBUTION = re.compile(r"torch\.distributions\.(\w+\.)?[A-Z]\w*")
_RETURN_THEIR_ARGUMENT = torch_api.words(
    """copy.copy copy.deepcopy reversed iter tqdm.tqdm tqdm.auto.tqdm torch.compile ddp_support.compile_model
    torch.jit.script
    torch.nn.utils.spectral_norm torch.nn.utils.weight_norm torch.nn.SyncBatchNorm.convert_sync_batchnorm"""
)


def call_result(project: Project, call: ast.Call) -> Values:
    found, function = NOTHING, call.func
    if not isinstance(function, ast.Attribute):
        callees = project.infer(function)
    else:
        results = [_method(project, owner, function.attr, call) for owner in project.infer(function.value)]
        found = found.union(*(result for result in results if result is not None))
        if None not in results:
            return found
        callees = project.infer(function)
        if found:  # other receivers were answered above
            callees -= ANYTHING
    return found.union(*(_called(project, callee, call) for callee in callees))


def _method(project: Project, owner: Value, method: str, call: ast.Call) -> Values | None:
    """The result of a method that torch or Python defines, or None for any other."""
    if isinstance(owner, Tensor):
        return one(torch_api.method_result(owner, method, call))
    if isinstance(owner, Plain):
        if owner.kind == "string" and method == "format":
            return one(Plain("string", owner.text.partition("{")[0] + "{}"))
        if owner.kind == "array" and method in ("item", "tolist"):
            return one(NUMBER if method == "item" else Plain("other"))
        return NOTHING if owner == NONE else one(Plain("array")) if owner.kind == "array" else ANYTHING
    if (
        isinstance(owner, Made)
        and owner.name == "super"
        and method in (*torch_api.MODULE_CONVERSIONS, "_apply")
    ):
        cls = class_around(call)
        return one(Instance(cls)) if cls and project.classes.is_module(cls) else None
    is_layer = project.classes.is_layer(owner)
    if is_layer and method in torch_api.MODULE_CONVERSIONS:
        return one(owner)
    if (is_layer or owner == UNKNOWN) and (listed := _module_listing(method, call)):
        return listed
    if isinstance(owner, Container) or (isinstance(owner, Made) and owner.name.endswith("Dict")):
        items = project.containers.item(one(owner), None)
        views: dict[str, Values] = {
            "values": one(Stream(items)),
            "items": one(Stream(one(Row((ANYTHING, items))))),
            "copy": one(owner),
            **dict.fromkeys(("get", "pop", "setdefault"), items),
        }
        return views.get(method, ANYTHING)
    return None


def _module_listing(method: str, call: ast.Call) -> Values:
    """What `parameters()`, `named_children()` and their like yield. Empty for another method."""
    listed = method.removeprefix("named_")
    if listed not in ("parameters", "buffers", "children", "modules"):
        return NOTHING
    layer = Made(torch_api.MODULE, call)
    member = one(
        Tensor(role="parameter") if listed == "parameters" else Tensor() if listed == "buffers" else layer
    )
    return one(Stream(member if listed == method else one(Row((one(Plain("string")), member)))))


def _called(project: Project, callee: Value, call: ast.Call) -> Values:
    match callee:
        case External(name):
            return _external(project, name, call)
        case Made("collections.namedtuple"):
            return one(Container("record", call))
        case Class(cls) if _is_record(project, cls):
            return one(Container("record", call))
        case Class(cls):
            return one(Instance(cls, call))
        case Function(node):
            yielded = [step.value or step for step in own_nodes(node, ast.Yield)]
            return (
                one(Stream(project.inference.union(yielded))) if yielded else _returned(project, callee, call)
            )
        case Instance(cls) if not project.classes.is_wrapper(callee):
            methods = project.classes.call_methods(cls)
            return NOTHING.union(*(_returned(project, Function(m, True), call) for m in methods)) or ANYTHING
        case Made(name, maker) if name.startswith("torch.nn.") and name not in torch_api.WRAPPERS:
            if torch_api.reduces_loss(name, maker):
                return one(Tensor("scalar"))
            several = any(word in name for word in ("RNN", "LSTM", "GRU", "Attention", "Identity", "Module"))
            return ANYTHING if several else one(Tensor("sized" if torch_api.has_weights(name) else "unknown"))
        case Made("functools.partial", maker) if maker.args:
            classes = (value for value in project.infer(maker.args[0]) if isinstance(value, Class | External))
            return NOTHING.union(*(_called(project, value, call) for value in classes)) or ANYTHING
        case Plain("none"):
            return NOTHING
    if isinstance(call.func, ast.Attribute):
        return torch_api.guessed_method_result(call.func.attr, call)
    return ANYTHING


def _is_record(project: Project, cls: ast.ClassDef) -> bool:
    """Whether a class is a dataclass or a NamedTuple without methods."""
    is_dataclass = any("dataclass" in ast.unparse(decorator) for decorator in cls.decorator_list)
    is_plain = not within(cls, ast.FunctionDef) and not project.classes.is_module(cls)
    return is_plain and (is_dataclass or "typing.NamedTuple" in project.classes.external_bases(cls))


def _returned(project: Project, callee: Function, call: ast.Call) -> Values:
    """What a function returns to one call. A returned parameter has this call's argument alone."""
    found, results = NOTHING, returned(callee.node)
    positional = scopes.parameters(callee.node)[callee.bound :]
    for result in results:
        if not isinstance(result, ast.Name) or not (sources := scopes.bindings(result)):
            found |= project.infer(result)
            continue
        for source in sources:
            passed = None
            if isinstance(source, ast.arg) and source in positional:
                passed = argument(call, positional.index(source), source.arg)
            found |= project.inference.narrowed(result, project.infer(passed or source))
    return found if results else one(NONE)


def _external(project: Project, name: str, call: ast.Call) -> Values:
    """What a call of a function from outside the project returns."""

    def given(position: int = 0) -> Values:
        node = argument(call, position)
        return project.infer(node) if node else ANYTHING

    containers = project.containers
    if name in CONTAINER_TYPES:
        return one(Container(CONTAINER_TYPES[name], call))
    if _DISTRIBUTION.fullmatch(name):
        return one(Container("record", call))
    if name in _RETURN_THEIR_ARGUMENT:
        return given()
    if name == "torch.device":
        return one(Device("fixed")) if len(call.args) > 1 else frozenset(map(torch_api.device, given()))
    if name == "torch.cuda.current_device":
        return one(Device("fixed"))
    if name.startswith("torch.") and "()" not in name and not torch_api.is_layer(name):
        first = given()
        tensors = [value for value in first if isinstance(value, Tensor)]
        if name in ("torch.cat", "torch.stack"):
            tensors = [value for value in containers.iterate(first) if isinstance(value, Tensor)]
        variants = [one(tensor) for tensor in tensors] + [first.difference(tensors)] * (set(tensors) != first)
        results = {torch_api.function_result(name, call, variant) for variant in variants}
        if None not in results:
            return frozenset(result for result in results if result)
    if name.startswith("numpy."):
        return one(Plain("array"))
    if name.startswith("math.") or name in ("len", "int", "float", "round", "bool"):
        return one(NUMBER)
    if name.startswith("ddp_support.") and (listed := _module_listing(name.rpartition(".")[2], call)):
        return listed
    match name:
        case "ddp_support.unprefixed" | "ddp_support.as_listed" | "ddp_support.shards" | "ddp_support.gather":
            return given()
        case "ddp_support.unwrap":
            return _unwrapped(project, given())
        case "getattr" if string(argument(call, 1)) == "module" and len(call.args) > 2:
            return _unwrapped(project, given())
        case "range":
            return one(Stream(one(NUMBER)))
        case "next":
            return containers.iterate(given())
        case "filter":
            return one(Stream(containers.iterate(given(1))))
        case "map":
            made = (_called(project, callee, call) for callee in given() if not isinstance(callee, Class))
            return one(Stream(NOTHING.union(*made) or ANYTHING))
        case "enumerate":
            return one(Stream(one(Row((one(NUMBER), containers.iterate(given()))))))
        case "zip" if not any(isinstance(arg, ast.Starred) for arg in call.args):
            return one(Stream(one(Row(tuple(containers.iterate(given(i)) for i in range(len(call.args)))))))
        case "sum":
            return frozenset(_summed(item) for item in containers.iterate(given())) | {NUMBER}
        case "getattr" if attribute := string(argument(call, 1)):
            found = NOTHING.union(*(project.members.of(owner, attribute) for owner in given()))
            return found | given(2) if len(call.args) > 2 else found
        case "getattr" if len(call.args) > 1:
            return ANYTHING | _registered_by_name(project, given(), given(1))
        case "getattr" | "eval" | "max" | "min" | "abs" | "zip" | "torch.load" | "pickle.load":
            return ANYTHING
    if "()" in name and isinstance(call.func, ast.Attribute) and name.startswith(("torch.nn.", "argparse.")):
        guess = torch_api.guessed_method_result(call.func.attr, call)
        return guess if guess != ANYTHING else one(Made(name, call))
    return one(Made(name, call))


def _registered_by_name(project: Project, owners: Values, names: Values) -> Values:
    """What `getattr` with a computed name can find: members registered by it, and methods with its prefix."""
    found = NOTHING
    for cls in (owner.cls for owner in owners if isinstance(owner, Instance)):
        for call in project.classes.registrations(project.classes.family(cls), *torch_api.REGISTRATIONS):
            if len(call.args) > 1 and not string(call.args[0]) and project.infer(call.args[0]) & names:
                found |= project.members.registered_by(call)
        prefixes = tuple(
            filter(None, (name.text.partition("{}")[0] for name in names if isinstance(name, Plain)))
        )
        bodies = (member for base in project.classes.mro(cls) for member in base.body)
        found |= {
            Function(m, True)
            for m in bodies
            if isinstance(m, ast.FunctionDef) and m.name.startswith(prefixes)
        }
    return found


def _unwrapped(project: Project, models: Values) -> Values:
    wrappers = frozenset(filter(project.classes.is_wrapper, models))
    inner = models.union(*(project.members.of(wrapper, "module") for wrapper in wrappers))
    return frozenset(filterfalse(project.classes.is_wrapper, inner))


def _summed(item: Value) -> Value:
    if isinstance(item, Tensor):
        return replace(item, role="constant" if item.role == "constant" else "trainable")
    return item if item == NUMBER else UNKNOWN

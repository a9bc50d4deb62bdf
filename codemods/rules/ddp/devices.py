"""A rank sees its own GPU alone, as cuda:0. Whatever may name another GPU is pointed at that one."""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.project import Project
from codemods.analysis.source import Module
from codemods.analysis.syntax import (
    argument,
    assigned_value,
    call_taking,
    keyword,
    last_name,
    parent,
    returned,
    text,
)
from codemods.analysis.torch_api import words
from codemods.editing.edits import AddArgument, Support, replace
from codemods.rules.ddp.changes import (
    Change,
    is_handled,
    is_support_call,
    passed_through,
    renamed,
)
from codemods.rules.ddp.generators import counts_gpus, gpu_of_state
from codemods.rules.ddp.tracing import options, setting_name, sources
from codemods.rules.ddp.workers import runs_in_worker
from codemods.rules.ddp.wraps import pickles_wrapper

_FAULT = "this may name a GPU that is not the rank's own"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_TAKE_A_GPU = frozenset(
    f"torch.cuda.{name}"
    for name in words(
        """set_device device synchronize get_device_name get_device_properties get_device_capability Stream
        current_stream default_stream memory_allocated max_memory_allocated memory_reserved mem_get_info
        max_memory_reserved memory_summary memory_stats reset_peak_memory_stats reset_max_memory_allocated
        utilization"""
    )
) | {
    "torch.set_default_device",
    *(f"torch.nn.parallel.{name}.apply" for name in ("Scatter", "Gather")),
}
_TAKE_GPUS_SECOND = frozenset(
    f"torch.nn.parallel.{module}{name}"
    for module in ("", "scatter_gather.")
    for name in ("scatter", "gather")
)
_SETTINGS = re.compile(r"(^|_)(args?|opts?|options|cfgs?|conf|configs?|flags|h?params|settings|hps?)$", re.I)
_GPU_NAME = re.compile(r"gpu|device|cuda|^dev$", re.I)


def device_changes(project: Project, module: Module) -> Iterator[Change]:
    search = _Search(project)
    for node, is_certain in _named_devices(project, module):
        for place in search.foreign(node, is_certain):
            if not is_handled(project, place):
                yield passed_through(place, "own_device", _FAULT)
    for name, call in options(module).items():
        if _is_device_option(name, call):
            kind = argument(call, None, "type")
            if kind is None:
                yield Change(call, _FAULT, (AddArgument(call, ("type=", Support("own_device"))),))
            elif last_name(kind) == "str":
                yield Change(call, _FAULT, (replace(kind, Support("own_device")),))
    for call in project.calls_in(module, words("torch.load")):
        has_target = argument(call, 1, "map_location") is not None
        if project.fact(pickles_wrapper) if has_target else not runs_in_worker(project, call):
            yield renamed(call.func, "load", "this checkpoint may name a GPU that is not the rank's own")
    if _VISIBLE in module.text:
        yield from _visible_devices(project, module)


def _is_device_option(name: str, call: ast.Call) -> bool:
    """Whether an option holds a string such as "cuda:1". argparse passes its default through `type` too."""
    default, kind = argument(call, None, "default"), argument(call, None, "type")
    if not name.endswith("device") or keyword(call, "choices") or keyword(call, "action"):
        return False
    is_text = kind is None or last_name(kind) in ("str", "own_device")
    return is_text and default is not None and bool(re.match(r"""["'](cuda|cpu)""", text(default)))


def _named_devices(project: Project, module: Module) -> Iterator[tuple[ast.expr, bool]]:
    """What is used as a device, and whether it is sure to be a GPU's name or number."""
    found: list[tuple[ast.expr | None, bool]] = []
    found += [(argument(call, 0, "device"), True) for call in module.calls("cuda")]
    found += [(argument(call, 0, "device"), True) for call in project.calls_in(module, _TAKE_A_GPU)]
    found += [(argument(call, 1), True) for call in project.calls_in(module, _TAKE_GPUS_SECOND)]
    states = project.calls_in(module, words("torch.cuda.get_rng_state torch.cuda.set_rng_state"))
    found += [(gpu, True) for gpu in map(gpu_of_state, states) if not counts_gpus(gpu)]
    found += [(argument(call, 0), False) for call in module.calls("to")]
    for call in project.calls_in(module, words("torch.device")):
        found.append((argument(call, 1, "index") or argument(call, 0), True))
    found += [(argument(call, 1), False) for call in project.calls_in(module, words("torch.load"))]
    for word in module.keywords("device", "map_location"):
        taker = call_taking(word.value)
        if taker and last_name(taker.func) != "cuda" and not project.calls.targets(taker):
            found.append((word.value, False))
    return ((node, is_certain) for node, is_certain in found if node)


class _Search:
    """Follows a device back to the fewest expressions that can bring in another GPU."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._seen: dict[tuple[ast.AST, bool], list[ast.expr]] = {}

    def foreign(self, node: ast.expr, is_certain: bool) -> list[ast.expr]:
        if (node, is_certain) not in self._seen:
            self._seen[node, is_certain] = []
            self._seen[node, is_certain] = self._foreign(node, is_certain)
        return self._seen[node, is_certain]

    def _foreign(self, node: ast.expr, is_certain: bool) -> list[ast.expr]:
        match node:
            case ast.Constant(value=str(name)):
                return [node] if re.fullmatch(r"cuda:0*[1-9]\d*", name) else []
            case ast.Constant(value=value):
                return [node] if type(value) is int and value > 0 else []
            case ast.UnaryOp() | ast.Lambda():
                return []
            case ast.IfExp(body=first, orelse=second):
                return self.foreign(first, is_certain) + self.foreign(second, is_certain)
            case ast.Dict(values=targets):
                return [place for target in targets for place in self.foreign(target, is_certain)]
            case ast.Call(func=function) if last_name(function) in ("device", "get_device", "current_device"):
                return []
            case ast.Call() if is_support_call(self._project, node):
                return []
            case ast.Call() if targets_ := self._project.calls.targets(node):
                results = (result for target in targets_ for result in returned(target.node))
                return [node] if any(self.foreign(result, False) for result in results) else []
            case ast.Name() | ast.Attribute():
                return self._variable(node, is_certain)
        written = text(node)
        is_setting = isinstance(node, ast.Subscript) and _GPU_NAME.search(written)
        return [node] if is_certain or is_setting or re.match(r"""f?["']cuda:""", written) else []

    def _variable(self, node: ast.Name | ast.Attribute, is_certain: bool) -> list[ast.expr]:
        name, project = last_name(node), self._project
        is_setting = isinstance(node, ast.Attribute) and bool(_SETTINGS.search(setting_name(node.value)))
        if isinstance(node, ast.Attribute) and not is_setting and last_name(node.value) != "self":
            return [node] if is_certain and name != "device" else []
        if not is_certain and not _GPU_NAME.search(name):
            return []
        declared = [options(module).get(name) for module in project.modules] if is_setting else []
        if any(call and _is_device_option(name, call) for call in declared):
            return []
        given = sources(project, node)
        is_device = name.lower().endswith("device")
        places = [place for source in given if source for place in self.foreign(source, is_certain)]
        if None in given and (is_setting or (is_certain and not is_device)):
            return [node]
        if any(declared) and not is_device:
            return [node]
        # A variable such as `gpu` may have other uses, which must keep its value.
        return places if is_device or not places else [node]


def _visible_devices(project: Project, module: Module) -> Iterator[Change]:
    written: list[ast.expr | None] = [word.value for word in module.keywords(_VISIBLE)]
    for name in module.strings(_VISIBLE):
        read: ast.expr | None = None
        match parent(name):
            case ast.Subscript(ctx=ast.Store()) as target:
                written.append(assigned_value(target))
            case ast.Subscript(ctx=ast.Load()) as read:
                pass
            case ast.Call(func=function, args=[_, value]) if last_name(function) == "putenv":
                written.append(value)
            case ast.Call(func=function) as call if last_name(function) in ("get", "getenv"):
                read = call
            case ast.Dict(keys=keys, values=values):
                written.append(values[keys.index(name)])
        if read and not is_handled(project, read):
            yield passed_through(read, "job_devices", "this would list the rank's one GPU")
    for node in written:
        if node and not is_support_call(project, node):
            yield passed_through(node, "visible_devices", "this would put every rank on the same GPU")

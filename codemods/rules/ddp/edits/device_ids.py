"""Maps each GPU that the code names by number to the rank's own, since every rank sees all GPUs.

x.cuda(0), torch.device("cuda:1"), torch.load(path)
os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
"""

import ast
from collections.abc import Iterator

from codemods.analysis.inference.dataflow import sources
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.inference.values import Made
from codemods.analysis.pytorch.wrappers import pickles_wrapper
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.script_options import options, setting_name
from codemods.analysis.source.syntax import (
    Def,
    ancestors,
    argument,
    arguments,
    assigned_value,
    call_taking,
    first_statement,
    function_of,
    inside,
    is_constant,
    is_load,
    last_name,
    parent,
    text,
)
from codemods.editing.edits import AddArgument, Insert, Support, replace
from codemods.rules.ddp.edits.changes import (
    Change,
    has_earlier_support,
    is_handled,
    is_support_call,
    passed_through,
    renamed,
)
from codemods.rules.ddp.edits.device_comparisons import Comparisons, comparisons
from codemods.rules.ddp.edits.device_origins import DeviceSearch, Place, is_device_option, numbered_device
from codemods.rules.ddp.edits.rng_states import counts_gpus, gpu_of_state
from codemods.rules.ddp.scripts.logging_calls import LOGGING
from codemods.rules.ddp.scripts.workers import runs_in_worker
from codemods.rules.ddp.scripts.wrapper_references import convertible_references

_FAULT = "this may name a GPU that is not the rank's own"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_QUERIES = words("get_device_name get_device_properties get_device_capability")
_TAKE_A_GPU = frozenset(
    f"torch.cuda.{name}"
    for name in _QUERIES
    | words(
        """set_device device synchronize Stream current_stream default_stream memory_allocated
        max_memory_allocated memory_reserved mem_get_info max_memory_reserved memory_summary memory_stats
        memory_cached max_memory_cached reset_peak_memory_stats reset_max_memory_allocated
        reset_max_memory_cached reset_accumulated_memory_stats utilization"""
    )
) | {
    "torch.set_default_device",
    "torch.Generator",
    *(f"torch.accelerator.{name}" for name in ("set_device_index", "synchronize", "current_stream")),
    *(f"torch.nn.parallel.{name}.apply" for name in ("Scatter", "Gather")),
}
_TAKE_GPUS_SECOND = frozenset(
    f"torch.nn.parallel.{module}{name}"
    for module in ("", "scatter_gather.")
    for name in ("scatter", "gather")
) | words("torch.cuda.set_per_process_memory_fraction")
_KEYWORDS = ("device", "map_location")
_KEYWORDS_OF_OTHER_PACKAGES = ("device_map", "device_id", "device_index", "gpu_id")
# These only read a device's name, and allocate nothing on it.
_READERS = LOGGING | _QUERIES
_READERS |= words(
    """str repr len int type isinstance hasattr getattr format join startswith endswith replace split index
    count add_argument autocast GradScaler"""
)


def device_changes(project: Project, module: Module) -> Iterator[Change]:
    hides_other_gpus = project.fact(has_earlier_support)
    compared = Comparisons() if hides_other_gpus else project.fact(comparisons)
    named = [(node, is_certain) for node, is_certain in _used_as_devices(project, module) if node]
    if not hides_other_gpus:
        named += [(node, False) for node in (*_spelled_out(module), *_handed_over(project, module))]
    named = [(node, is_certain) for node, is_certain in named if not _is_only_read(project, node)]
    named += [(node, False) for node in compared.moved.get(module, ())]
    search = DeviceSearch(project, compared.kept, hides_other_gpus)
    places = dict.fromkeys(
        place
        for node, is_certain in named
        for place in search.foreign(_numbering(project, node), is_certain)
        if place not in compared.kept and not _is_mapped(project, place)
    )
    for place in places:
        if not any(outer in places for outer in ancestors(place)):
            yield from _mapped(place)
    for name, call in options(module).items():
        if is_device_option(name, call) and call not in compared.kept:
            kind = argument(call, None, "type")
            if kind is None:
                yield Change(call, _FAULT, (AddArgument(call, ("type=", Support("own_device"))),))
            elif last_name(kind) == "str":
                yield Change(call, _FAULT, (replace(kind, Support("own_device")),))
    for call in project.calls_in(module, words("torch.load")):
        target = argument(call, 1, "map_location")
        if target and (hides_other_gpus or not _may_keep_gpus(project, target)):
            is_due = project.fact(pickles_wrapper)
        else:
            is_due = not runs_in_worker(project, call)
        if is_due:
            yield renamed(call.func, "load", "this checkpoint may name a GPU that is not the rank's own")
    if _VISIBLE in module.text:
        yield from _visible_devices(project, module)


def _may_keep_gpus(project: Project, map_location: ast.expr) -> bool:
    """Whether tensors may go back to the GPU that they were saved from."""
    values = sources(project, map_location) if isinstance(map_location, ast.Name) else [map_location]
    for value in values:
        values += [value.body, value.orelse] if isinstance(value, ast.IfExp) else []
    return any(isinstance(value, ast.Dict) or is_constant(value, None) for value in values)


def _numbering(project: Project, node: ast.expr) -> ast.expr:
    """The argument of a compared `torch.device(...)` that holds the number. Otherwise the node itself."""
    is_compared = isinstance(parent(node), ast.Compare)
    if isinstance(node, ast.Call) and is_compared and "torch.device" in project.names(node.func):
        return argument(node, 1, "index") or argument(node, 0) or node
    return node


def _mapped(place: Place) -> Iterator[Change]:
    if isinstance(place, ast.expr):
        yield passed_through(place, "own_device", _FAULT)
        return
    function, reads = function_of(place), scopes.uses(place)
    if len(reads) == 1:
        yield passed_through(reads[0], "own_device", _FAULT)
    elif isinstance(function, Def) and (first := first_statement(function)):
        code = (f"{place.arg} = ", Support("own_device"), f"({place.arg})")
        yield Change(place, _FAULT, (Insert(first, code),))


def _is_mapped(project: Project, place: Place) -> bool:
    calls = (outer for outer in ancestors(place) if isinstance(outer, ast.Call))
    return any(last_name(call.func) == "own_device" and is_support_call(project, call) for call in calls)


def _used_as_devices(project: Project, module: Module) -> Iterator[tuple[ast.expr | None, bool]]:
    """The arguments that are used as devices, each with whether it surely is no dtype or tensor."""
    for call in (*module.calls("cuda"), *project.calls_in(module, _TAKE_A_GPU)):
        yield argument(call, 0, "device"), True
    yield from ((argument(call, 1), True) for call in project.calls_in(module, _TAKE_GPUS_SECOND))
    states = project.calls_in(module, words("torch.cuda.get_rng_state torch.cuda.set_rng_state"))
    yield from ((gpu, True) for gpu in map(gpu_of_state, states) if not counts_gpus(gpu))
    yield from ((argument(call, 0), False) for call in module.calls("to"))
    for call in project.calls_in(module, words("torch.device")):
        yield argument(call, 1, "index") or argument(call, 0, "type"), True
    yield from ((argument(call, 1), False) for call in project.calls_in(module, words("torch.load")))
    others = () if project.fact(has_earlier_support) else _KEYWORDS_OF_OTHER_PACKAGES
    for word in module.keywords(*_KEYWORDS, *others):
        taker = call_taking(word.value)
        if taker and last_name(taker.func) != "cuda" and not project.calls.receivers(word.value, taker):
            yield word.value, False


def _spelled_out(module: Module) -> Iterator[ast.expr]:
    """Each literal such as "cuda:0", and the 0 of `{"device": 0}`. They are edited where they stand."""
    for piece in module.unordered(ast.Constant) if "cuda:" in module.text else ():
        if node := numbered_device(piece):
            outer = parent(node)
            is_both = isinstance(outer, ast.IfExp) and all(
                "cuda:" in text(it) for it in (outer.body, outer.orelse)
            )
            yield outer if isinstance(outer, ast.IfExp) and is_both else node
    for key in _device_keys(module):
        if isinstance(table := parent(key), ast.Dict) and key in table.keys:
            value = table.values[table.keys.index(key)]
            yield from [value] if isinstance(value, ast.Constant) else ()


def _device_keys(module: Module) -> list[ast.Constant]:
    return module.strings("device") if '"device"' in module.text or "'device'" in module.text else []


def _handed_over(project: Project, module: Module) -> Iterator[ast.expr]:
    """The devices that are passed to another package, as in `clip.load(name, device)`."""
    lookups = (it for it in map(parent, _device_keys(module)) if isinstance(it, ast.expr))
    for read in (*module.reads("device"), *(it for it in lookups if setting_name(it) == "device")):
        taker = call_taking(read)
        if not taker or read not in taker.args or last_name(taker.func) in ("to", "cuda", "device"):
            continue
        is_helper = is_support_call(project, taker) and last_name(taker.func) not in ("main_first", "once")
        if not is_helper and not project.calls.receivers(read, taker):
            yield read
    for store in module.attributes.get("device", ()):
        value = None if is_load(store) else assigned_value(store)
        if value and any(isinstance(owner, Made) for owner in project.infer(store.value)):
            yield value


def _is_only_read(project: Project, node: ast.expr) -> bool:
    """Whether a device is only compared, printed, used as a key or passed as `device_ids`."""
    inner: ast.AST = node
    for outer in ancestors(node):
        match outer:
            case ast.Compare() | ast.MatchValue() | ast.FormattedValue() | ast.Assert() | ast.Raise():
                return True
            case ast.Expr():
                return isinstance(inner, ast.Constant)
            case ast.Dict(keys=keys) if inner in keys:
                return True
            case ast.Subscript(slice=key) if inner is key:
                return True
            case ast.Call(func=function) if last_name(function) != "device":
                if last_name(function) in _QUERIES:  # any other number may be out of range
                    return text(node).strip("\"'") in ("0", "cuda:0")
                if function in project.fact(convertible_references):
                    return not inside(node, arguments(outer)[0])
                return last_name(function) in _READERS
            case ast.stmt() | ast.Lambda() | ast.arguments():
                break
        inner = outer
    return False


def _visible_devices(project: Project, module: Module) -> Iterator[Change]:
    written: list[ast.expr | None] = [word.value for word in module.keywords(_VISIBLE)]
    for name in module.strings(_VISIBLE):
        read: ast.expr | None = None
        match parent(name):
            case ast.Subscript(ctx=ast.Store()) as target:
                written.append(assigned_value(target))
            case ast.Subscript(ctx=ast.Load()) as read:
                pass
            case ast.Call(func=function, args=[_, value]) if last_name(function) in ("putenv", "setdefault"):
                written.append(value)
            case ast.Call(func=function) as call if last_name(function) in ("get", "getenv"):
                read = call
            case ast.Dict(keys=keys, values=values):
                written.append(values[keys.index(name)])
        if read and not is_handled(project, read):
            yield passed_through(read, "job_devices", "this would not list one GPU for each rank")
    for node in written:
        if node and not is_support_call(project, node):
            yield passed_through(node, "visible_devices", "this may leave a rank without a GPU of its own")

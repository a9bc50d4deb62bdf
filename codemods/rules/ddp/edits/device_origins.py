"""Follows a device back to the fewest expressions that need `own_device`.

device = cfg.device    # edited once, here
x.to(device), y.to(device)
"""

import ast
import re
from collections.abc import Collection, Sequence

from codemods.analysis.inference.classes import class_around, class_of, own_attribute
from codemods.analysis.inference.dataflow import sources
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Class, Instance, Made, Namespace
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.script_options import SETTINGS, declarations, setting_name
from codemods.analysis.source.syntax import (
    Def,
    Node,
    argument,
    assigned_value,
    call_of,
    call_taking,
    conditions,
    function_of,
    is_load,
    is_main_guard,
    is_spread,
    keyword,
    last_name,
    module_of,
    parent,
    returned,
    statement_of,
    text,
)
from codemods.rules.ddp.edits.changes import is_support_call
from codemods.rules.ddp.scripts.entry_points import entry_points

GPU_NAME = re.compile(r"gpu|device|cuda|(^|_)dev\d*$|local_rank", re.I)
_READS_SETTINGS = re.compile(r"argparse|yaml|json|toml|conf|dict|namespace|munch|box", re.I)
_NUMBERED = re.compile(r"cuda:(\d*|%.*|\{.*)")
_BUILDERS = ("format", "join")

Place = ast.expr | ast.arg
"""An expression to pass through `own_device`, or a parameter whose callers are not known."""


def numbered_device(piece: ast.Constant) -> ast.expr | None:
    """All of `"cuda:1"`, `f"cuda:{n}"`, `"cuda:%d" % n` or `"cuda:" + n`, given the string in it."""
    if not (isinstance(piece.value, str) and (found := _NUMBERED.fullmatch(piece.value))):
        return None
    if found[1].isdigit():
        return None if isinstance(parent(piece), ast.JoinedStr) else piece
    match outer := parent(piece):
        case ast.JoinedStr(values=[first, _]) | ast.BinOp(left=first) if first is piece:
            return outer
        case ast.Attribute(attr="format"):
            return call_of(outer)
    return None


def is_device_option(name: str, call: ast.Call) -> bool:
    """Whether an option holds a string such as "cuda:1". argparse passes its default through `type` too."""
    default, kind = argument(call, None, "default"), argument(call, None, "type")
    if not name.endswith("device") or any(keyword(call, it) for it in ("choices", "action", "nargs")):
        return False
    is_text = kind is None or last_name(kind) in ("str", "own_device")
    return is_text and default is not None and bool(re.match(r"""["'](cuda|cpu)""", text(default)))


def is_setting(project: Project, node: ast.expr) -> bool:
    """Whether this reads a setting, as `args.device` and `config["device"]` do, and not a tensor."""
    if not isinstance(node, ast.Attribute):
        return not isinstance(node, ast.Name) and bool(setting_name(node))
    if own_attribute(node):
        return False
    if SETTINGS.search(setting_name(node.value)):
        return True
    owner = node.value
    if isinstance(owner, ast.Attribute):  # `cfg.train.device`
        return is_setting(project, owner) and not re.search("weight|bias|data|grad", owner.attr)
    if not isinstance(owner, ast.Name) or runs_on_replica(project, node):
        return False
    return any(
        isinstance(value, Namespace | Class)
        or (isinstance(value, Instance) and not project.classes.is_module(value.cls))
        or (isinstance(value, Made) and "torch" not in value.name and _READS_SETTINGS.search(value.name))
        for value in project.infer(owner)
    )


def sources_across_files(project: Project, node: ast.Name | ast.Attribute) -> list[ast.expr | None]:
    """As `sources`, and through imports, properties and the fields of a class."""
    if isinstance(node, ast.Name):
        if all(isinstance(binding, ast.alias) for binding in scopes.bindings(node)):
            return _globals(project, project.imported_by(module_of(node)), node.id) or [None]
        return sources(project, node)
    if own_attribute(node) and (cls := class_around(node)):
        if getters := project.classes.methods(cls, node.attr):
            return [result for getter in getters for result in returned(getter)]
        return sources(project, node)
    for owner in project.infer(node.value) if isinstance(node.value, ast.Name) else ():
        if isinstance(owner, Namespace) and (module := project.module_at(owner.location)):
            return _globals(project, [module.path], node.attr) or [None]
        if isinstance(owner, Instance) and (stores := project.classes.stores([owner.cls], node.attr)):
            return list(map(assigned_value, stores))
    stores = [it for it in project.attributes(node.attr) if not is_load(it) and not own_attribute(it)]
    is_known = all(_is_overwritten(node, own) for own in _by_program(project, node, stores))
    return [*map(assigned_value, stores), *([] if is_known else [None])]


def _by_program(project: Project, read: ast.AST, places: Sequence[Node]) -> list[list[Node]]:
    """For each script that runs `read`, those of `places` that the script runs too."""
    programs = [entry.reach for entry in project.fact(entry_points) if read in entry.reach]
    return [[place for place in places if place in reach] for reach in programs] or [list(places)]


def _globals(project: Project, paths: list[str], name: str) -> list[ast.expr | None]:
    modules: list[Module] = project.mentioning(name)
    modules = [module for module in modules if module.path in paths] or modules
    bindings = (it for m in modules for it in scopes.bindings_by_scope(m, name).get(m.tree, ()))
    return [assigned_value(binding) for binding in bindings if isinstance(binding, ast.Name)]


def _is_overwritten(read: ast.Attribute, stores: list[ast.Attribute]) -> bool:
    """Whether the code sets a setting before this read, whatever a file or the command line said."""
    near = [it for it in stores if module_of(it) is module_of(read) and function_of(it) is function_of(read)]
    if near and all(read.lineno <= (statement_of(store).end_lineno or 0) for store in near):
        return False
    branches = [conditions(store) for store in stores if not _is_default(store, read)]
    branches = [[it for it in tests if not is_main_guard(parent(it[0]))] for tests in branches]
    taken = {branch for tests in branches for branch in tests}
    return any(all((test, not holds) in taken for test, holds in tests) for tests in branches)


def _is_default(store: ast.Attribute, read: ast.Attribute) -> bool:
    """Whether a store is a default that settings can override, as `_C.DEVICE = "cuda"` in another file."""
    is_in_other_file = not function_of(store) and module_of(store) is not module_of(read)
    return is_in_other_file and isinstance(assigned_value(store), ast.Constant)


class DeviceSearch:
    """Follows a device back to the fewest expressions that can bring in another rank's GPU."""

    def __init__(self, project: Project, kept: Collection[ast.AST], hides_other_gpus: bool) -> None:
        self._project = project
        self._kept = kept
        """The nodes that must keep their value. Their later uses are edited instead."""
        self._hides_other_gpus = hides_other_gpus
        """Whether each rank sees only its own GPU, as GPU 0. Support files before 0.4 work so."""
        self._seen: dict[tuple[ast.AST, bool], list[Place]] = {}

    def foreign(self, node: ast.expr, is_certain: bool) -> list[Place]:
        """The places that need `own_device` for this device to be the rank's.

        With `is_certain`, the value is known to name a GPU, and cannot be a dtype or a tensor.
        """
        if (node, is_certain) not in self._seen:
            self._seen[node, is_certain] = []
            self._seen[node, is_certain] = self._foreign(node, is_certain)
        return self._seen[node, is_certain]

    def _foreign(self, node: ast.expr, is_certain: bool) -> list[Place]:
        project = self._project
        match node:
            case ast.Constant(value=value):
                number = re.fullmatch(r"cuda:(\d+)", value) if isinstance(value, str) else None
                index = int(number[1]) if number else value if type(value) is int else -1
                return [node] if index >= self._hides_other_gpus else []
            case ast.UnaryOp() | ast.Lambda() | ast.Compare():
                return []
            case ast.IfExp(body=first, orelse=second):
                places = self.foreign(first, is_certain) + self.foreign(second, is_certain)
                return [node] if places == [first, second] else places
            case ast.BoolOp(values=parts) | ast.Dict(values=parts):
                places = [place for part in parts for place in self.foreign(part, is_certain)]
                return [node] if len(places) > 1 and not self._hides_other_gpus else places
            case ast.List(elts=items) | ast.Tuple(elts=items):
                places = [place for item in items for place in self.foreign(item, is_certain)]
                return [node] if len(places) > 1 and is_certain and isinstance(node, ast.List) else places
            case ast.ListComp(elt=item):
                return self.foreign(item, is_certain)
            case ast.Call(func=function, args=[*_, inner]) if last_name(function) == "device":
                # Its argument is edited where it is made, unless that must keep its value.
                return [node] if node in self._kept and self.foreign(inner, True) else []
            case ast.Call(func=ast.Name(id="str"), args=[inner]):
                return self.foreign(inner, is_certain)
            case ast.Call(func=function) if last_name(function) in ("device", "get_device", "current_device"):
                if not project.calls.targets(node):
                    return []
            case ast.Call(func=function) if is_support_call(project, node):
                return [node] if last_name(function) == "device_count" else []
            case ast.Name() | ast.Attribute():
                return self._variable(node, is_certain)
        if isinstance(node, ast.Call) and project.calls.targets(node):
            places = [
                place for result in project.calls.results(node) for place in self.foreign(result, False)
            ]
            return places if all(map(self._is_spelled_out, places)) else [node]
        written = text(node)
        if is_certain or re.match(r"""f?["']cuda:""", written):
            return [node]
        if isinstance(node, ast.Call):
            written = setting_name(node) or written * (last_name(node.func) in ("int", "getenv"))
        return [node] if GPU_NAME.search(written) and not written.endswith(("dtype']", 'dtype"]')) else []

    def _is_spelled_out(self, place: Place) -> bool:
        """Whether it is a string such as "cuda:0", which is edited wherever it is written."""
        if self._hides_other_gpus or place in self._kept:
            return False
        if isinstance(place, ast.IfExp):
            return self._is_spelled_out(place.body) and self._is_spelled_out(place.orelse)
        return bool(re.match(r"""f?["']cuda:""", text(place)))

    def _is_settled(self, node: ast.expr) -> bool:
        """Whether a device needs no edit of its own."""
        return all(map(self._is_spelled_out, self.foreign(node, False)))

    def _variable(self, node: ast.Name | ast.Attribute, is_certain: bool) -> list[Place]:
        name, project = last_name(node), self._project
        is_named = bool(GPU_NAME.search(name))
        if isinstance(node, ast.Attribute) and not (is_certain or is_named):
            return []
        is_option = isinstance(node, ast.Attribute) and is_setting(project, node)
        if isinstance(node, ast.Attribute) and not is_option and not own_attribute(node):
            is_own = name == "device" or (name == "index" and last_name(node.value) == "device")
            return [node] if not is_own and (is_certain or not self._hides_other_gpus) else []
        declared = declarations(project.modules, name) if is_option else []
        values = sources_across_files(project, node)
        is_device = name.lower().endswith(("device", "map_location"))
        is_mapped = all(is_device_option(name, it) and it not in self._kept for it in declared)
        if declared and is_mapped and all(_by_program(project, node, declared)):
            values = list(filter(None, values))
        elif declared and not is_device:
            return [node]
        if not (is_certain or is_named):  # most often a tensor or a dtype
            if not self._hides_other_gpus and any(GPU_NAME.search(text(it)) for it in _looped_over(node)):
                return [node]
            values = [
                it for it in values if it and (isinstance(it, ast.Constant) or GPU_NAME.search(text(it)))
            ]
            values = [it for it in values if not isinstance(it, ast.Call) or not self._is_tensor(it)]
        places = [place for value in values if value for place in self.foreign(value, is_certain)]
        if None in values:
            if is_option or (is_certain and not is_device):
                return [node]
            places += [] if self._hides_other_gpus else self._untraced(node)
        if any(place in self._kept for place in places):
            return [node]
        # A variable such as `gpu` may have other uses, which must keep its value.
        return places if is_device or all(map(self._is_spelled_out, places)) else [node]

    def _is_tensor(self, call: ast.Call) -> bool:
        return last_name(call.func) not in ("device", "int", *_BUILDERS) and not setting_name(call)

    def _untraced(self, node: ast.Name | ast.Attribute) -> list[Place]:
        """The places to edit for a device with an unknown source."""
        if isinstance(node, ast.Attribute):
            cls = class_around(node)
            bases = self._project.classes.external_bases(cls) if cls else set()
            # Another package's base class looks after `self.device`.
            is_inherited = any(not base.startswith(("torch.", "object", "abc.", "typing.")) for base in bases)
            return [] if is_inherited and node.attr == "device" else [node]
        places: list[Place] = []
        bindings = scopes.bindings(node)
        for binding in bindings:
            if isinstance(binding, ast.arg):
                places += [binding] if self._is_given_from_outside(binding) else []
            elif not assigned_value(binding) and not self._is_returned(binding):
                lists = _looped_over(node)
                if not lists or not all(isinstance(it, ast.Name) and self._is_settled(it) for it in lists):
                    return [node]
        return places if bindings else [node]

    def _is_returned(self, binding: scopes.Binding) -> bool:
        """Whether a variable is unpacked from a function that returns the rank's own device there."""
        row = parent(binding)
        call = assigned_value(row) if isinstance(row, ast.Tuple) else None
        if not isinstance(row, ast.Tuple) or not isinstance(call, ast.Call):
            return False
        results = self._project.calls.results(call)
        position = list[ast.AST](row.elts).index(binding)
        return bool(results) and all(
            isinstance(it, ast.Tuple)
            and len(it.elts) == len(row.elts)
            and self._is_settled(it.elts[position])
            for it in results
        )

    def _is_given_from_outside(self, parameter: ast.arg) -> bool:
        """Whether a parameter may get a device that no call spells out. Those that do are edited there."""
        function = function_of(parameter)
        if not isinstance(function, Def) or self._project.calls.passed_to(parameter)[1]:
            return False
        return self._takes_settings(function, parameter.arg)

    def _takes_settings(self, function: Def, name: str, depth: int = 3) -> bool:
        """Whether a function may get an argument from `**config`, or from a caller in another package."""
        calls = self._project.calls
        callers = calls.calls_of(function)
        if not callers and class_of(function) and function.name != "__init__":
            callers = list(filter(None, map(call_of, calls.mentions(function.name))))
        elif not callers:
            is_handed_on = any(map(call_taking, calls.mentions(function.name)))
            is_command = bool(function.decorator_list or module_of(function).calls("Fire"))
            return function.name == "__init__" or is_handed_on or is_command
        for call in (call for call in callers if is_spread(call) and not keyword(call, name)):
            outer = function_of(call)
            spread = [it.value for it in call.args if isinstance(it, ast.Starred)]
            spread += [word.value for word in call.keywords if word.arg is None]
            own = [it.arg for it in (outer.args.vararg, outer.args.kwarg) if it] if outer else []
            forwards = depth and all(isinstance(it, ast.Name) and it.id in own for it in spread)
            if not (forwards and isinstance(outer, Def)) or self._takes_settings(outer, name, depth - 1):
                return True
        return False


def _looped_over(node: ast.expr) -> list[ast.expr]:
    """The `devices` of `for node in devices`, also inside `zip` or `enumerate`."""
    found = []
    for target in scopes.bindings(node):
        row = parent(target)
        loop = parent(row) if isinstance(row, ast.Tuple) else row
        if isinstance(loop, ast.For | ast.comprehension):
            items = loop.iter
            if isinstance(row, ast.Tuple) and isinstance(items, ast.Call):
                columns = items.args if last_name(items.func) == "zip" else [items, *items.args[:1]]
                items = dict(zip(list[ast.AST](row.elts), columns, strict=False)).get(target, items)
            found.append(items)
    return found

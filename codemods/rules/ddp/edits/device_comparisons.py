"""Comparisons of a device with a GPU's number. They must give the original's result on every rank.

if x.get_device() == ddp.own_device(0):    # the tensor is on the rank's GPU, so the number is mapped too
if args.device == "cuda:0":                # the option keeps its value, and its other uses are mapped
"""

import ast
import re
from dataclasses import dataclass, field

from codemods.analysis.inference.classes import own_attribute
from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.replicas import runs_on_replica
from codemods.analysis.source.count_comparisons import tested_count
from codemods.analysis.source.files import Module, per_file
from codemods.analysis.source.script_options import declarations, options, setting_name
from codemods.analysis.source.syntax import call_taking, is_load, last_name, module_of, parent, string, text
from codemods.rules.ddp.edits.changes import is_support_call
from codemods.rules.ddp.edits.device_origins import GPU_NAME, is_setting, sources_across_files
from codemods.rules.ddp.scripts.logging_calls import is_only_logged

_NUMBER = re.compile(r"""cuda(?::|["'], *)(\d+)""")


@dataclass
class Comparisons:
    kept: set[ast.AST] = field(default_factory=set)
    """The expressions and options that must keep their value, because a test or a name depends on it."""
    moved: dict[Module, list[ast.expr]] = field(default_factory=dict)
    """The values that are compared with the rank's own device, and so go through `own_device` too."""


def comparisons(project: Project) -> Comparisons:
    found = Comparisons()
    constant: list[tuple[ast.expr, list[ast.AST]]] = []
    for test, subject, other in (it for module in project.modules for it in _candidates(module)):
        if is_support_call(project, other):
            continue
        is_number = any(tested_count(test)[1]) and not all(tested_count(test)[1])
        numbers = set(_NUMBER.findall(text(other)))
        if not (is_number or numbers or _is_actual_device(project, subject)):
            continue
        path, ends = _trace(project, subject)
        if all(end and _is_actual_device(project, end) for end in ends):
            if not runs_on_replica(project, test) and isinstance(test.ops[0], _Equality):
                found.moved.setdefault(module_of(test), []).append(other)
        elif numbers and all(string(it) and set(_NUMBER.findall(string(it) or "")) <= numbers for it in ends):
            constant.append((other, path))
        elif numbers or last_name(subject).endswith(("device", "index")):
            found.kept.update(path)
    for name, call in (it for module in project.modules for it in options(module).items()):
        if name.endswith("device") and any(_is_in_a_name(project, it) for it in project.attributes(name)):
            found.kept.add(call)
    for other, path in constant:
        if found.kept.isdisjoint(path):
            found.moved.setdefault(module_of(other), []).append(other)
        else:
            found.kept.update(path)
    return found


_Equality = ast.Eq | ast.NotEq | ast.In | ast.NotIn


@per_file
def _candidates(module: Module) -> list[tuple[ast.Compare, ast.expr, ast.expr]]:
    """Each comparison that may be about a device: the test, the device and the other side."""
    if "device" not in module.text and "cuda:" not in module.text:
        return []
    found = []
    for test in module.unordered(ast.Compare):
        sides = [test.left, test.comparators[0]]
        for subject, other in (sides, sides[::-1]):
            if isinstance(subject, ast.Call) and last_name(subject.func) == "str" and subject.args:
                subject = subject.args[0]
            name = setting_name(subject) or last_name(getattr(subject, "func", subject))
            name = last_name(getattr(subject, "value", subject)) if name == "index" else name
            if name and (GPU_NAME.search(name) or _NUMBER.match(string(other) or "")):
                found.append((test, subject, other))
    return found


def _is_actual_device(project: Project, node: ast.expr) -> bool:
    """Whether this is a tensor's device or the current device, and not a setting."""
    match node:
        case ast.Attribute(value=inner, attr="index"):
            return _is_actual_device(project, inner)
        case ast.Attribute(attr="device"):
            return not own_attribute(node) and not is_setting(project, node)
        case ast.Call(func=function, args=[]) if last_name(function) in ("get_device", "current_device"):
            return not project.calls.targets(node)
    return False


def _trace(project: Project, start: ast.expr) -> tuple[list[ast.AST], list[ast.expr | None]]:
    """The nodes that a device comes through, and its origins. None stands for an unknown origin."""
    path: list[ast.expr] = [start]
    declared: list[ast.AST] = []
    ends: list[ast.expr | None] = []
    for node in path:
        earlier: list[ast.expr | None] = []
        match node:
            case _ if _is_actual_device(project, node):
                ends.append(node)
            case ast.IfExp(body=first, orelse=second):
                earlier = [first, second]
            case ast.Attribute(value=inner, attr="index"):
                earlier = [inner]
            case ast.Call(func=function, args=[*_, inner]) if last_name(function) in ("device", "str"):
                earlier = [inner]
            case ast.Name() | ast.Attribute():
                earlier = sources_across_files(project, node)
                if isinstance(node, ast.Attribute) and is_setting(project, node):
                    declared += declarations(project.modules, node.attr)
            case _:
                ends.append(node)
        ends += [None] * (None in earlier)
        path += [it for it in dict.fromkeys(earlier) if it and it not in path]
    return [*path, *declared], ends


def _is_in_a_name(project: Project, read: ast.Attribute) -> bool:
    """Whether an option is made part of a string such as a file's name, which all ranks must agree on."""
    outer, taker = parent(read), call_taking(read)
    is_joined = taker is not None and last_name(taker.func) in ("format", "join")
    if not is_load(read) or not (is_joined or isinstance(outer, ast.FormattedValue | ast.BinOp)):
        return False
    return is_setting(project, read) and not is_only_logged(project, read)

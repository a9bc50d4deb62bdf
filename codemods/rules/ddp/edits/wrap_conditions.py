"""Switches a conditional wrap on under torchrun, together with the code that tests the same condition.

if args.n_gpu > 1: model = nn.DataParallel(model)
if args.n_gpu > 1: loss = loss.mean()
"""

import ast
from collections.abc import Collection, Iterator

from codemods.analysis.inference.dataflow import holder_reads, reads
from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.project import Project
from codemods.analysis.pytorch.wrappers import wrapper_calls
from codemods.analysis.source.script_options import declarations, setting_name
from codemods.analysis.source.syntax import (
    Def,
    ancestors,
    conditions,
    function_of,
    guards,
    inside,
    parent,
    returned,
    text,
    within,
)
from codemods.editing.edits import Code, Imported, Support, replace
from codemods.rules.ddp.edits.changes import Change, is_support_call, passed_through
from codemods.rules.ddp.edits.checkpoint_keys import (
    as_asked,
    can_keep_keys,
    follows_the_wrap,
    has_keys,
    infers_keys_from_wrapper,
    key_change,
)
from codemods.rules.ddp.edits.gpu_count import comes_from_count
from codemods.rules.ddp.edits.one_gpu_wraps import asks_for_one, gpu_origins
from codemods.rules.ddp.scripts.entry_points import EntryPoint
from codemods.rules.ddp.scripts.gpu_conditions import SEVERAL, Switch, parts, switches

_FAULT = "this would be decided as if the job had one GPU"


def _uses(project: Project, wrap: ast.expr) -> list[ast.Call]:
    """The calls that make a wrapper: directly, through a subclass, or through a function that returns it."""
    found = wrapper_calls(project, wrap)
    for call in list(found):
        function = function_of(call)
        if isinstance(function, Def) and len(function.body) <= 12 and function.name != "__init__":
            is_about_it = returned(function) or SEVERAL.search(function.name)
            found += [caller for caller in project.calls.calls_of(function) if is_about_it]
    return found


def _branching(test: ast.expr) -> ast.If | ast.IfExp:
    return next(outer for outer in ancestors(test) if isinstance(outer, ast.If | ast.IfExp))


def _branch(switch: Switch, taken: bool = True) -> list[ast.AST]:
    """The branch that runs with several GPUs, or with `taken=False` the other one."""
    choice = _branching(switch.node)
    wanted = next(want for part, want in parts(choice.test, True) if inside(switch.node, part))
    branch = choice.body if (wanted == switch.on) == taken else choice.orelse
    return list(branch) if isinstance(branch, list) else [branch]


def _forced(project: Project, switch: Switch, needs_gpu: bool = False) -> Iterator[Change]:
    """The change that makes a test hold under torchrun. With `needs_gpu`, not on CPU ranks."""
    node, on = switch.node, switch.on
    if switch.kind == "presence" or any(asks_for_one(project, switch)):
        return
    if switch.kind == "count" and needs_gpu:
        counted = comes_from_count(project, node) or is_support_call(project, node)
        count: Code = (node,) if counted else (Support("device_count"), "(", node, ")")
        yield Change(node, _FAULT, (replace(node, Support("real_gpus"), "(", *count, ")"),))
    elif any(is_support_call(project, call) for call in within(node, ast.Call)):
        return
    elif switch.kind == "count":
        if not comes_from_count(project, node):
            yield passed_through(node, "device_count", _FAULT)
    elif ".is_distributed()" not in text(_branching(node).test):
        if isinstance(negation := parent(node), ast.UnaryOp):
            node, on = negation, not on
        is_split: Code = (Support("is_distributed"), "()")
        if needs_gpu:
            is_split = ("(", *is_split, " and ", Imported("torch"), ".cuda.is_available())")
        code: Code = (node, " or " if on else " and not ", *is_split)
        outer = parent(node)
        binds_tighter = isinstance(outer, ast.UnaryOp) or (
            on and isinstance(outer, ast.BoolOp) and isinstance(outer.op, ast.And)
        )
        yield Change(node, _FAULT, (replace(node, *(("(", *code, ")") if binds_tighter else code)),))


def _needs_gpu(project: Project, node: ast.AST) -> bool:
    """Whether code runs only where there is a GPU."""
    found = (switch for test, outcome in guards(node) for switch in switches(project, test, outcome))
    return any(switch.kind == "presence" for switch in found)


def guards_of_wraps(project: Project, entry: EntryPoint) -> list[tuple[Switch, ast.Call]]:
    """The GPU tests that decide whether a script wraps its model, each with that wrap."""
    uses = [call for wrap in entry.wraps for call in _uses(project, wrap) if call in entry.reach]
    return [
        (switch, call)
        for call in uses
        for test, outcome in guards(call)
        for switch in switches(project, test, outcome)
        if not is_support_call(project, switch.node)
        and not any(inside(other, node) for node in _branch(switch, taken=False) for other in uses)
    ]


def _is_on_by_default(entry: EntryPoint, switch: Switch) -> bool:
    """Whether a flag's option has `default=ddp.is_distributed()`."""
    return any("is_distributed()" in text(call) for call in declarations(entry.reach.modules, switch.name))


def _kept_for_keys(
    project: Project, entry: EntryPoint, guarding: list[tuple[Switch, ast.Call]]
) -> list[Switch]:
    """The tests that are not switched on, since that could change a checkpoint's keys."""
    asking = [(it, call) for it, call in guarding if it.kind != "presence" and any(_forced(project, it))]
    is_inferred = asking and infers_keys_from_wrapper(project, entry.reach)
    return [it for it, call in asking if has_keys(call) and (is_inferred or not can_keep_keys(project, call))]


def left_to_the_arguments(project: Project, entry: EntryPoint) -> Iterator[ast.expr]:
    """The tests around a wrap that torchrun does not switch on, although the arguments may leave it off."""
    guarding = guards_of_wraps(project, entry)
    kept = _kept_for_keys(project, entry, guarding)
    for switch in dict.fromkeys(switch for switch, _ in guarding):
        ones = asks_for_one(project, switch)
        if switch in kept or (any(ones) and not all(ones)):
            yield _branching(switch.node).test


def condition_changes(project: Project, entry: EntryPoint, own_options: Collection[str]) -> Iterator[Change]:
    """Switches on a script's wraps. `own_options` select its own DDP path, and are left alone."""
    guarding = guards_of_wraps(project, entry)
    several = [switch for switch, _ in guarding if switch.kind != "presence"]
    if not several:
        return
    unwrapping = {
        switch: access
        for module in entry.reach.modules
        for access in module.attributes.get("module", ())
        for test, outcome in conditions(access)
        for switch in switches(project, test, outcome)
        if switch.kind != "presence" and access in entry.reach and not is_support_call(project, switch.node)
    }
    kept = {switch.name for switch in _kept_for_keys(project, entry, guarding)}.union(own_options)
    is_off_on_cpu = all(_needs_gpu(project, call) for _, call in guarding)

    def forced(switch: Switch) -> list[Change]:
        if switch.name in kept or _is_on_by_default(entry, switch):
            return []
        expects_wrap = switch in unwrapping and switch not in several
        needs_gpu = is_off_on_cpu and expects_wrap and not _needs_gpu(project, unwrapping[switch])
        return list(_forced(project, switch, needs_gpu and not _is_zero_on_cpu(project, switch)))

    overruled = {switch.node for switch in several if forced(switch)}
    asked = {call: as_asked(project, call, overruled) for _, call in guarding}
    yield from (
        key_change(call, condition) for call, condition in asked.items() if condition and has_keys(call)
    )
    keeps_keys = overruled or any(call in entry.reach for call in project.calls_to("ddp_support.unprefixed"))
    followers = [*unwrapping, *_other_tests(project, entry, [*several, *unwrapping])]
    for switch in dict.fromkeys([*several, *followers, *_passed_on(project, entry, several)]):
        if switch in several or not keeps_keys or follows_the_wrap(_branching(switch.node)):
            yield from forced(switch)


def _is_zero_on_cpu(project: Project, switch: Switch) -> bool:
    """Whether a count is taken only where there is a GPU, as `device_count() if is_available() else 0` is."""
    values = (it.value for it in gpu_origins(project, switch.node)) if switch.kind == "count" else ()
    counts = [call for it in values if it for call in within(it, ast.Call) if comes_from_count(project, call)]
    return bool(counts) and all(_needs_gpu(project, call) for call in counts)


def _other_tests(project: Project, entry: EntryPoint, known: list[Switch]) -> Iterator[Switch]:
    """The other tests of the same flags and counts, such as `if args.n_gpu > 1: loss = loss.mean()`."""
    wanted = {(switch.kind, switch.name) for switch in known if switch.name}
    for module in entry.reach.modules:
        if names := [name for _, name in wanted if name in module.text]:
            choices: list[ast.If | ast.IfExp] = [*module.nodes(ast.If), *module.nodes(ast.IfExp)]
            for test in (choice.test for choice in choices):
                if any(name in text(test) for name in names) and test in entry.reach:
                    yield from (s for s in switches(project, test) if (s.kind, s.name) in wanted)


def _passed_on(project: Project, entry: EntryPoint, known: list[Switch]) -> Iterator[Switch]:
    """The tests of the same flags under other names, as after `fit(model, averaged=args.multi_gpu)`."""
    flags = [switch for switch in known if switch.kind == "flag" and setting_name(switch.node)]
    for switch in flags:
        starts = [
            switch.node,
            *(origin.value for origin in gpu_origins(project, switch.node) if origin.value),
        ]
        starts += [read for it in starts if isinstance(it, ast.Attribute) for read in reads(project, it)]
        for node in reachable(starts, lambda it: holder_reads(project, it)):
            test = next((it.test for it in ancestors(node) if isinstance(it, ast.If | ast.IfExp)), None)
            if test and node in dict(parts(test, True)) and node in entry.reach:
                yield Switch("flag", node, switch.on)

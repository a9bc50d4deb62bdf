"""Makes a wrap that stands under a condition active under torchrun, with the code that depends on it."""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.project import Project
from codemods.analysis.syntax import (
    Def,
    ancestors,
    argument,
    block_of,
    conditions,
    function_of,
    guards,
    inside,
    last_name,
    parent,
    returned,
    same,
    statement_of,
    text,
    within,
)
from codemods.editing.edits import Code, Insert, Support, replace
from codemods.rules.ddp.changes import Change, is_support_call, passed_through
from codemods.rules.ddp.gpu_count import comes_from_count
from codemods.rules.ddp.keys import (
    as_asked,
    can_keep_keys,
    follows_the_wrap,
    has_keys,
    infers_keys_from_wrapper,
    key_change,
    unprefixed,
)
from codemods.rules.ddp.one_gpu import asks_for_one, origins
from codemods.rules.ddp.scripts.entry_points import EntryPoint
from codemods.rules.ddp.switches import SEVERAL, Switch, parts, switch_of, switches
from codemods.rules.ddp.tracing import holders_of, is_only_logged, options, reads, setting_name
from codemods.rules.ddp.wraps import wrapper_calls

_FAULT = "this would be decided as if the job had one GPU"
_NEEDS_GPU = re.compile(r"\bcuda\b(?!\.(device_count|is_available|manual_seed|empty_cache))|\.to\([^)]*gpu")


def _uses(project: Project, wrap: ast.expr) -> list[ast.Call]:
    """The calls that make a wrapper: directly, through a subclass, or through a function that returns it."""
    found = wrapper_calls(project, wrap)
    for call in list(found):
        function = function_of(call)
        if isinstance(function, Def) and len(function.body) <= 12 and function.name != "__init__":
            is_about_it = returned(function) or SEVERAL.search(function.name)
            found += [caller for caller, _ in project.calls.callers(function) if is_about_it]
    return found


def _branching(test: ast.expr) -> ast.If | ast.IfExp:
    return next(outer for outer in ancestors(test) if isinstance(outer, ast.If | ast.IfExp))


def _branch(switch: Switch, taken: bool = True) -> list[ast.AST]:
    """The code that GPUs lead to, or with `taken=False` the code that they lead past."""
    choice = _branching(switch.node)
    wanted = next(want for part, want in parts(choice.test, True) if inside(switch.node, part))
    branch = choice.body if (wanted == switch.on) == taken else choice.orelse
    return list(branch) if isinstance(branch, list) else [branch]


def _needs_gpu(switch: Switch, uses: list[ast.Call]) -> bool:
    """Whether the branch would fail on the CPU. The wrapper's own `cuda()` does not."""
    wrapped = ""
    for node in _branch(switch):
        code = ast.unparse(node)
        for call in (call for call in uses if inside(call, node)):
            code = code.replace(f"{ast.unparse(call)}.cuda(", f"{ast.unparse(call)}.(")
        if wrapped:
            code = code.replace(f"{wrapped}.cuda(", "")
        if _NEEDS_GPU.search(code) and not code.startswith("print("):
            return True
        if isinstance(node, ast.Assign) and node.value in uses:
            wrapped = ast.unparse(node.targets[0])
    return False


def _forced(project: Project, switch: Switch) -> Iterator[Change]:
    node, on = switch.node, switch.on
    if any(asks_for_one(project, switch)):
        return
    if any(is_support_call(project, call) for call in within(node, ast.Call)) and switch.kind != "presence":
        return
    if switch.kind == "count":
        if not comes_from_count(project, node):
            yield passed_through(node, "device_count", _FAULT)
        return
    helper = "is_distributed" if switch.kind == "flag" else "ranks_without_gpus"
    if f".{helper}()" not in text(_branching(node).test):
        if isinstance(negation := parent(node), ast.UnaryOp):
            node, on = negation, not on
        code: Code = (node, " or " if on else " and not ", Support(helper), "()")
        outer = parent(node)
        binds_tighter = isinstance(outer, ast.UnaryOp) or (
            on and isinstance(outer, ast.BoolOp) and isinstance(outer.op, ast.And)
        )
        yield Change(node, _FAULT, (replace(node, *(("(", *code, ")") if binds_tighter else code)),))


def _wrap_on_cpu(
    project: Project, switch: Switch, call: ast.Call, is_plain: bool, asked: str
) -> Iterator[Change]:
    """Repeats `model = DataParallel(model)` after a branch that needs a GPU."""
    choice, statement, module = _branching(switch.node), statement_of(call), argument(call, 0, "module")
    if not (isinstance(choice, ast.If) and isinstance(statement, ast.Assign) and module):
        return
    target, following = statement.targets[0], block_of(choice)[block_of(choice).index(choice) + 1 :]
    tests = [test for test, _ in conditions(call) if inside(test, choice)]
    around = [switch_of(project, part) for test in tests for part, _ in parts(test, True)]
    if not all(it and not any(asks_for_one(project, it)) for it in around):
        return
    if text(choice).startswith("elif") or (following and "ranks_without_gpus" in text(following[0])):
        return
    while isinstance(module, ast.Call) and isinstance(module.func, ast.Attribute):
        module = module.func.value
    if same(target, module):
        dim = argument(call, 3, "dim")
        maker = Support("parallelize") if is_plain else text(call.func)
        wrap: Code = (maker, f"({text(target)}{f', dim={text(dim)}' if dim else ''})")
        wrap = unprefixed(wrap, asked) if asked else wrap
        code = ("if ", Support("ranks_without_gpus"), f"():\n    {text(target)} = ", *wrap)
        yield Change(call, _FAULT, (Insert(choice, code, after=True),))


def guards_of_wraps(project: Project, entry: EntryPoint) -> list[tuple[Switch, ast.Call]]:
    """The tests of the hardware that decide whether a script wraps, each with its wrap."""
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
    declared = (options(module).get(switch.name) for module in entry.reach.modules)
    return any(call and "is_distributed()" in text(call) for call in declared)


def _kept_for_keys(
    project: Project, entry: EntryPoint, guarding: list[tuple[Switch, ast.Call]]
) -> list[Switch]:
    """The tests that stay as the arguments set them, since forcing them could change checkpoint keys."""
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


def condition_changes(project: Project, entry: EntryPoint) -> Iterator[Change]:
    uses = [call for wrap in entry.wraps for call in _uses(project, wrap) if call in entry.reach]
    guarding = guards_of_wraps(project, entry)
    if not guarding:
        return
    unwrapping = [
        switch
        for module in entry.reach.modules
        for access in module.attributes.get("module", ())
        for test, outcome in conditions(access)
        for switch in switches(project, test, outcome)
        if access in entry.reach and not is_support_call(project, switch.node)
    ]
    several = [switch for switch, _ in guarding if switch.kind != "presence"]
    kept = {switch.name for switch in _kept_for_keys(project, entry, guarding)}

    def forced(switch: Switch) -> list[Change]:
        return (
            [] if switch.name in kept or _is_on_by_default(entry, switch) else list(_forced(project, switch))
        )

    overruled = {switch.node for switch in several if forced(switch)}
    asked = {call: as_asked(project, call, overruled) for _, call in guarding}
    yield from (
        key_change(call, condition) for call, condition in asked.items() if condition and has_keys(call)
    )
    keeps_keys = overruled or any(call in entry.reach for call in project.calls_to("ddp_support.unprefixed"))
    if several:
        followers = [switch for switch in unwrapping if switch.kind != "presence"]
        followers += [
            *_namesakes(project, entry, [*several, *followers]),
            *_passed_on(project, entry, several),
        ]
        for switch in dict.fromkeys([*several, *followers]):
            if switch in several or not keeps_keys or follows_the_wrap(_branching(switch.node)):
                yield from forced(switch)

    # On the CPU the wrap is switched on only if everything that expects it can follow.
    present = [(switch, call) for switch, call in guarding if switch.kind == "presence"]
    expecting = [switch for switch in unwrapping if switch.kind == "presence"]
    by_hand = any(last_name(wrap) == "replicate" for wrap in entry.wraps)
    if present and not by_hand and not any(_needs_gpu(switch, uses) for switch in expecting):
        for switch, call in present:
            if _needs_gpu(switch, uses):
                yield from _wrap_on_cpu(project, switch, call, call.func in entry.wraps, asked[call])
            else:
                yield from _forced(project, switch)
        # `if use_gpu and multi_gpu: device_ids = ...` prepares what the wrap reads.
        tests = (_branching(switch.node).test for switch in _namesakes(project, entry, several))
        beside = [switch for test in tests for switch in switches(project, test) if switch.kind == "presence"]
        for switch in (*expecting, *beside, *_around_counts(project, entry)):
            if not _needs_gpu(switch, uses):
                yield from _forced(project, switch)


def _around_counts(project: Project, entry: EntryPoint) -> Iterator[Switch]:
    """Tests such as `device_count() if is_available() else 1`, which must agree with the wrapper."""
    for module in entry.reach.modules:
        for call in module.calls("device_count"):
            tests = conditions(call) if call in entry.reach and not is_only_logged(project, call) else ()
            for test, outcome in tests:
                yield from (
                    switch for switch in switches(project, test, outcome) if switch.kind == "presence"
                )


def _namesakes(project: Project, entry: EntryPoint, known: list[Switch]) -> Iterator[Switch]:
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
        starts = [switch.node, *(origin.value for origin in origins(project, switch.node) if origin.value)]
        queue = [
            *starts,
            *(read for it in starts if isinstance(it, ast.Attribute) for read in reads(project, it)),
        ]
        for node in queue:
            holders = holders_of(project, node)
            queue += [read for holder in holders for read in reads(project, holder) if read not in queue]
            test = next((it.test for it in ancestors(node) if isinstance(it, ast.If | ast.IfExp)), None)
            if test and node in dict(parts(test, True)) and node in entry.reach:
                yield Switch("flag", node, switch.on)

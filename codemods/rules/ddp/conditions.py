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
    call_of,
    conditions,
    function_of,
    guards,
    inside,
    is_constant,
    last_name,
    parent,
    returned,
    same,
    statement_of,
    string,
    text,
    within,
)
from codemods.editing.edits import AddArgument, Code, Insert, Support, replace
from codemods.rules.ddp.changes import Change, is_support_call, passed_through
from codemods.rules.ddp.entry_points import EntryPoint
from codemods.rules.ddp.gpu_count import comes_from_count
from codemods.rules.ddp.switches import SEVERAL, Switch, parts, switch_of, switches
from codemods.rules.ddp.tracing import is_only_logged, options

_FAULT = "this would be decided as if the job had one GPU"
_NEEDS_GPU = re.compile(r"\bcuda\b(?!\.(device_count|is_available|manual_seed|empty_cache))|\.to\([^)]*gpu")


def _uses(project: Project, wrap: ast.expr) -> list[ast.Call]:
    """The calls that make a wrapper: directly, through a subclass, or through a function that returns it."""
    owner = parent(wrap)
    found = [call for call in [call_of(wrap)] if call]
    if isinstance(owner, ast.ClassDef):
        names = [cls.name for cls in (owner, *project.classes.descendants(owner))]
        mentions = [n for name in names for m in project.mentioning(name) for n in m.names.get(name, ())]
        found += filter(None, map(call_of, [*mentions, *project.attributes(*names)]))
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


def _wrap_on_cpu(project: Project, switch: Switch, call: ast.Call, is_plain: bool) -> Iterator[Change]:
    """Repeats `model = DataParallel(model)` after a branch that needs a GPU."""
    choice, statement, module = _branching(switch.node), statement_of(call), argument(call, 0, "module")
    if not (isinstance(choice, ast.If) and isinstance(statement, ast.Assign) and module):
        return
    target, following = statement.targets[0], block_of(choice)[block_of(choice).index(choice) + 1 :]
    tests = [test for test, _ in conditions(call) if inside(test, choice)]
    if not all(switch_of(project, part) for test in tests for part, _ in parts(test, True)):
        return
    if text(choice).startswith("elif") or (following and "ranks_without_gpus" in text(following[0])):
        return
    while isinstance(module, ast.Call) and isinstance(module.func, ast.Attribute):
        module = module.func.value
    if same(target, module):
        dim = argument(call, 3, "dim")
        maker = Support("parallelize") if is_plain else text(call.func)
        wrap = (f"{text(target)} = ", maker, f"({text(target)}{f', dim={text(dim)}' if dim else ''})")
        code = ("if ", Support("ranks_without_gpus"), "():\n    ", *wrap)
        yield Change(call, _FAULT, (Insert(choice, code, after=True),))


def _switched_on_by_default(entry: EntryPoint, switch: Switch) -> list[Change] | None:
    """For a flag such as `--parallel`, one edit to its option in place of one to every test of it."""
    declared = (options(module).get(switch.name) for module in entry.reach.modules)
    calls = [call for call in declared if call and call in entry.reach]
    if switch.kind != "flag" or not switch.on or not calls:
        return None
    found = []
    for call in calls:
        default = argument(call, None, "default")
        if string(argument(call, None, "action")) != "store_true":
            return None
        if default is None:
            edit = AddArgument(call, ("default=", Support("is_distributed"), "()"))
            found.append(Change(call, _FAULT, (edit,)))
        elif is_constant(default, False):
            found.append(Change(call, _FAULT, (replace(default, Support("is_distributed"), "()"),)))
    return found


def condition_changes(project: Project, entry: EntryPoint) -> Iterator[Change]:
    uses = [call for wrap in entry.wraps for call in _uses(project, wrap) if call in entry.reach]
    guarding = [
        (switch, call)
        for call in uses
        for test, outcome in guards(call)
        for switch in switches(project, test, outcome)
        if not is_support_call(project, switch.node)
        and not any(inside(other, node) for node in _branch(switch, taken=False) for other in uses)
    ]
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
    if several:
        several += [switch for switch in unwrapping if switch.kind != "presence"]
        for switch in dict.fromkeys([*several, *_namesakes(project, entry, several)]):
            changes = _switched_on_by_default(entry, switch)
            yield from _forced(project, switch) if changes is None else changes

    # On the CPU the wrap is switched on only if everything that expects it can follow.
    present = [(switch, call) for switch, call in guarding if switch.kind == "presence"]
    expecting = [switch for switch in unwrapping if switch.kind == "presence"]
    by_hand = any(last_name(wrap) == "replicate" for wrap in entry.wraps)
    if present and not by_hand and not any(_needs_gpu(switch, uses) for switch in expecting):
        for switch, call in present:
            if _needs_gpu(switch, uses):
                yield from _wrap_on_cpu(project, switch, call, call.func in entry.wraps)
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

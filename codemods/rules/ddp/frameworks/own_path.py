"""A script's own DistributedDataParallel path beside DataParallel, and the options that choose it.

if args.distributed: model = DistributedDataParallel(model)
else: model = DataParallel(model)

`torchrun train.py` takes the DataParallel path, converted. With one of those options, `setup()` is skipped.
"""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.script_options import options
from codemods.analysis.source.syntax import (
    argument,
    assigned_value,
    block_of,
    conditions,
    conjuncts,
    guards,
    is_constant,
    last_name,
    location,
    module_of,
    parent,
    statement_of,
    string,
    text,
    within,
)
from codemods.editing.edits import Code, Support, quoted
from codemods.rules.ddp.edits.changes import Obstacle
from codemods.rules.ddp.frameworks.disabled_code import DisabledCode, default_of
from codemods.rules.ddp.frameworks.trainers import TRAINER_ADVICE, trainer_calls
from codemods.rules.ddp.scripts.entry_points import EntryPoint, entry_points, own_processes

_ABOUT_RANKS = re.compile(
    r"local_rank|^rank$|launcher|(^|_)dist($|_)|distrib|ddp|world|multi_?proc|parallel|horovod|deepspeed|accelerat"
    r"|slurm|nodes|lightning|fabric|fsdp",
    re.I,
)
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_NEEDS_LOCAL_RANK = re.compile(r"local_rank\W*[=!]= *-1|set_device\([\w.(]+\.local_rank")
_FINDS_LOCAL_RANK = re.compile(r"TrainingArguments|local_rank\W*=[^=\n]*(environ|getenv|get_rank|\brank\b)")
_SAYS_DISTRIBUTED = re.compile(r"[\w.]*(rank != -1|distributed|ddp|dist_train)", re.I)
_SPAWN = words("torch.multiprocessing.spawn torch.multiprocessing.start_processes")


@dataclass(frozen=True)
class OwnPath:
    disabled: DisabledCode
    """The code that surely runs on this path only."""
    calls: list[ast.Call] = field(default_factory=list)
    """The calls that start the process group, followed by those that wrap in DistributedDataParallel."""
    chosen_by: Mapping[str, ast.Call | None] = field(default_factory=dict)
    """The options that select this path, with their `add_argument` calls."""
    obstacles: list[Obstacle] = field(default_factory=list)

    def holds(self, node: ast.AST) -> bool:
        """Whether code belongs to this path: it is `disabled`, or has the same test as one of `calls`."""
        leading = {tests[0] for tests in map(_own_tests, self.calls) if len(tests) == 1}
        return not leading.isdisjoint(_own_tests(node)) or node in self.disabled


def rank_variables(module: Module) -> list[ast.Constant]:
    """Where a file names one of the environment variables that torchrun sets."""
    names = module.strings(*_RANK_VARIABLES) if "RANK" in module.text or "WORLD_SIZE" in module.text else []
    return [node for node in names if re.search("environ|getenv", ast.unparse(parent(node)))]


def own_path(project: Project, entry: EntryPoint, ignored: Callable[[ast.AST], bool]) -> OwnPath:
    reach = entry.reach
    found = (it for m in reach.modules for it in (*own_processes(project, m), *trainer_calls(project, m)))
    calls = sorted((call for call in found if call in reach and not ignored(call)), key=_is_wrap)
    starts, nothing = [call for call in calls if not _is_wrap(call)], DisabledCode(project, reach, {})
    if not calls:
        return OwnPath(nothing)
    declared = {name: it for m in reversed(reach.modules) for name, it in options(m).items() if it in reach}
    if pinned := _deciding(project, entry, declared, starts or calls, calls):
        return OwnPath(DisabledCode(project, reach, pinned), calls, {name: declared[name] for name in pinned})
    variables = (node for module in reach.modules for node in rank_variables(module))
    read = [node for node in variables if node in reach and not ignored(node)]
    looks_for_ranks = any(not isinstance(parent(node), ast.Subscript) for node in read)
    if (
        not starts and not looks_for_ranks and all(map(guards, calls))
    ):  # these cannot run without a process group
        return OwnPath(nothing, calls)
    if starts and _is_beyond_torchrun(project, entry, starts, {str(node.value) for node in read}):
        tested = (
            it.attr for call in starts for test, _ in guards(call) for it in within(test, ast.Attribute)
        )
        names = ["local_rank", *(name for name in tested if name.islower() and _ABOUT_RANKS.search(name))]
        return OwnPath(nothing, calls, {name: declared.get(name) for name in names})
    return OwnPath(nothing, calls, obstacles=[_obstacle(project, entry, calls)])


def is_only_on_own_path(project: Project, node: ast.AST) -> bool:
    """Whether code runs only on a script's own path, where the support file is off."""
    paths = [disabled for entry, disabled in project.fact(_disabled_code) if node in entry.reach]
    return bool(paths) and all(node in disabled for disabled in paths)


def _disabled_code(project: Project) -> list[tuple[EntryPoint, DisabledCode]]:
    entries = project.fact(entry_points)
    return [(entry, own_path(project, entry, lambda _: False).disabled) for entry in entries]


def _is_wrap(call: ast.Call) -> bool:
    return last_name(call.func).endswith(("DistributedDataParallel", "DDP"))


def _deciding(
    project: Project,
    entry: EntryPoint,
    declared: Mapping[str, ast.Call],
    starts: list[ast.Call],
    calls: list[ast.Call],
) -> dict[str, ast.Constant]:
    """The fewest options whose defaults keep the script off its own path, and on DataParallel."""
    defaults = {name: default_of(call) for name, call in declared.items() if _ABOUT_RANKS.search(name)}
    setters = (call for module in entry.reach.modules for call in module.calls("set_defaults"))
    overruled = {word.arg for call in setters for word in call.keywords}
    pinned = {name: default for name, default in defaults.items() if default and name not in overruled}
    with_all = DisabledCode(project, entry.reach, pinned)
    unreached = [call for call in calls if call in with_all]
    if not set(starts) <= set(unreached):
        return {}
    for name in sorted(pinned, key=lambda name: "parallel" not in name):
        others = {other: default for other, default in pinned.items() if other != name}
        if all(call in DisabledCode(project, entry.reach, others) for call in unreached):
            pinned = others
    return {} if all(wrap in DisabledCode(project, entry.reach, pinned) for wrap in entry.wraps) else pinned


def _is_beyond_torchrun(project: Project, entry: EntryPoint, starts: list[ast.Call], read: set[str]) -> bool:
    """Whether torchrun alone cannot start this path: it needs an option, Slurm, or an edited constant."""
    modules = entry.reach.modules
    if any(call in entry.reach for module in modules for call in project.calls_in(module, _SPAWN)):
        return False
    finds_local_rank = "LOCAL_RANK" in read or any(_FINDS_LOCAL_RANK.search(it.text) for it in modules)

    def needs_more(call: ast.Call) -> bool:
        tests = guards(call)
        if not tests or last_name(call.func) != "init_process_group":
            return False
        if any(holds and _is_switched_off(test) for test, holds in tests):
            return True
        code = [*(text(test) for test, _ in tests), *map(text, block_of(statement_of(call)))]
        if not finds_local_rank and any(map(_NEEDS_LOCAL_RANK.search, code)):
            return True
        return bool(argument(call, None, "rank")) and read.isdisjoint({"RANK", "LOCAL_RANK"})

    return all(map(needs_more, starts))


def _is_switched_off(test: ast.expr) -> bool:
    """Whether a test reads a constant such as `distributed = False`, which users edit in the script."""
    bound = scopes.bindings(test)
    return bool(bound) and all(is_constant(assigned_value(it), False) for it in bound)


def _own_tests(node: ast.AST) -> list[str]:
    """The tests such as `args.distributed` that must hold for a node to run."""
    required = (part for test, holds in conditions(node) if holds for part in conjuncts(test))
    return list(filter(_SAYS_DISTRIBUTED.fullmatch, map(ast.unparse, required)))


def _is_complete(entry: EntryPoint, calls: list[ast.Call]) -> bool:
    """Whether the path starts processes, wraps the model and divides the data."""
    texts = (module.text for module in entry.reach.modules)
    divides = any(re.search(r"Distributed\w*Sampler\(|num_replicas|num_shards", it) for it in texts)
    return divides and _is_wrap(calls[-1]) and not _is_wrap(calls[0])


def _obstacle(project: Project, entry: EntryPoint, calls: list[ast.Call]) -> Obstacle:
    for call in (call for call in calls if call in trainer_calls(project, module_of(call))):
        advice = TRAINER_ADVICE.format(script=entry.script.path)
        return Obstacle(call, "it trains with a Hugging Face `Trainer`", advice)
    name, wrap = last_name(calls[0].func), location(entry.wraps[0])
    reason = f"it has a distributed path of its own, with `{name}`, and no option is seen to switch that off"
    remedy = f"If you never take it, remove it. If you do, put the ignore comment on the wrap ({wrap})."
    if _is_complete(entry, calls):
        remedy = f"That path looks complete. {_how_to_start(project, entry, calls, {})} {remedy}"
    return Obstacle(calls[0], reason, remedy)


def _flags(name: str, option: ast.Call | None) -> list[str]:
    return list(filter(None, map(string, option.args))) if option else [f"--{name}"]


def _how_to_start(
    project: Project, entry: EntryPoint, calls: list[ast.Call], chosen_by: Mapping[str, ast.Call | None]
) -> str:
    modules = entry.reach.modules
    switches = {name: option for name, option in chosen_by.items() if option and name != "local_rank"}
    given = [word for name, option in switches.items() for word in _on(name, option)]
    takes_rank = "local_rank" in chosen_by or any("local_rank" in options(module) for module in modules)
    reads_rank = any("LOCAL_RANK" in text(it) for module in modules for it in rank_variables(module))
    addresses = [argument(call, None, "init_method") for call in calls if not _is_wrap(call)]
    command = " ".join([entry.script.path, *given])
    if any(call in entry.reach for module in modules for call in project.calls_in(module, _SPAWN)):
        return f"Start it with `python {command}`."
    if all(addresses) and not any("env://" in module.text for module in modules):
        return "Start each of its processes as before."
    if takes_rank and (chosen_by or not reads_rank):
        given.append("--local_rank=$LOCAL_RANK")
        # torch.distributed.launch now spells it --local-rank, which these scripts do not know.
        command = f"torchrun --nproc-per-node N --no-python sh -c 'python {command} --local_rank=$LOCAL_RANK'"
    else:
        command = f"torchrun --nproc-per-node N {command}"
    verify = (
        f"migrate-ddp verify --branch HEAD --run '{entry.script.path} ARGS' --own-path='{' '.join(given)}'"
    )
    return f"Start it with `{command}`, and compare it with DataParallel by `{verify}`."


def _on(name: str, option: ast.Call) -> Iterator[str]:
    yield max(_flags(name, option), key=len)
    if not argument(option, None, "action"):
        yield "pytorch" if name == "launcher" else name.upper()


def own_path_note(project: Project, entry: EntryPoint, path: OwnPath) -> str:
    if not path.chosen_by or not _is_complete(entry, path.calls):
        return ""
    is_by_option = all(call in path.disabled for call in path.calls if not _is_wrap(call))
    return (
        f"{entry.script.path} also has a DistributedDataParallel path of its own, which looks complete and "
        f"is left as it is. {'' if is_by_option else 'Switch it on as before. '}"
        f"{_how_to_start(project, entry, path.calls, path.chosen_by)} It may train "
        "differently from the DataParallel path, which is the one that plain torchrun reproduces."
    )


def skipping_code(entry: EntryPoint, path: OwnPath) -> Code:
    """The `if not ddp.takes_own_path(...):` line that goes above `setup()`. Empty if none is needed."""
    listed: list[str] = []
    for name, option in path.chosen_by.items():
        value = getattr(default_of(option), "value", None) if option else {"local_rank": -1}.get(name)
        unless = "" if value is None or isinstance(value, bool) else f"!={value}"
        listed += [flag + unless for flag in _flags(name, option)]
    given = ", ".join(quoted(it, entry.script.tree.body[0]) for it in listed)
    return ("if not ", Support("takes_own_path"), f"({given}):") if listed else ()


def selects_own_path(entry: EntryPoint, given: Mapping[str, str]) -> bool:
    """Whether a command with these options and values makes a converted script skip `setup()`."""
    listed = (string(it) or "" for call in entry.script.calls("takes_own_path") for it in call.args)
    pairs = (
        (flag.lstrip("-").replace("-", "_"), off) for flag, _, off in (it.partition("!=") for it in listed)
    )
    return any(name in given and (not off or given[name] != off) for name, off in pairs)

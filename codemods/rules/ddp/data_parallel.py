"""Converts each entry point from DataParallel to DistributedDataParallel, whole or not at all."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial

from codemods.analysis.inference.project import SUPPORT_FILE, Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.pytorch.wrappers import wrapper_calls
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    ancestors,
    call_taking,
    conditions,
    last_name,
    location,
    module_of,
    statement_of,
    text,
    within,
)
from codemods.editing.edits import Enclose, Fix, fix
from codemods.rules.base import Diagnosis, Example, Rule
from codemods.rules.ddp.blockers.refusals import entry_obstacles, module_obstacles
from codemods.rules.ddp.edits.changes import Change, Obstacle, has_earlier_support, is_support_call, renamed
from codemods.rules.ddp.edits.clocks import clock_changes
from codemods.rules.ddp.edits.device_ids import device_changes
from codemods.rules.ddp.edits.downloads import download_changes
from codemods.rules.ddp.edits.fallback import special_wraps
from codemods.rules.ddp.edits.gpu_count import count_changes
from codemods.rules.ddp.edits.loaders import loader_changes, loading_note, unshared_loaders
from codemods.rules.ddp.edits.metric_decisions import decision_changes
from codemods.rules.ddp.edits.one_gpu_wraps import asks_for_one, listed_as_one, one_gpu_changes
from codemods.rules.ddp.edits.open_files import open_changes
from codemods.rules.ddp.edits.replica_index import replica_index_changes
from codemods.rules.ddp.edits.reporting import inside_reporter, reporting_changes
from codemods.rules.ddp.edits.rng_states import gpu_state_changes
from codemods.rules.ddp.edits.seeds import hash_dependent, seed_changes
from codemods.rules.ddp.edits.signals import signal_changes, unsynchronized_changes
from codemods.rules.ddp.edits.threads import thread_changes
from codemods.rules.ddp.edits.wrap_conditions import condition_changes, guards_of_wraps, left_to_the_arguments
from codemods.rules.ddp.edits.wraps import unused_imports, wrap_changes
from codemods.rules.ddp.edits.writes import write_changes
from codemods.rules.ddp.frameworks.own_path import OwnPath, own_path, own_path_note, skipping_code
from codemods.rules.ddp.frameworks.rank_queries import rank_queries
from codemods.rules.ddp.frameworks.run_managers import run_manager_changes
from codemods.rules.ddp.frameworks.shuffled_datasets import stream_changes
from codemods.rules.ddp.frameworks.trainers import trainer_notes
from codemods.rules.ddp.scripts.dead_code import is_dead
from codemods.rules.ddp.scripts.entry_points import EntryPoint, entry_points
from codemods.rules.ddp.scripts.setup_placement import setup_edits
from codemods.rules.ddp.scripts.unconverted import unconverted_wraps
from codemods.rules.ddp.scripts.wrapper_references import is_foreign

_FINDERS = (
    count_changes,
    device_changes,
    write_changes,
    open_changes,
    download_changes,
    reporting_changes,
    clock_changes,
    decision_changes,
    seed_changes,
    gpu_state_changes,
    replica_index_changes,
    run_manager_changes,
    stream_changes,
)


@dataclass(frozen=True)
class _Survey:
    """The changes and obstacles in one file, whichever script runs it."""

    project: Project
    module: Module

    @cached_property
    def changes(self) -> list[Change]:
        return [change for finder in _FINDERS for change in finder(self.project, self.module)]

    @cached_property
    def obstacles(self) -> list[Obstacle]:
        return list(module_obstacles(self.project, self.module))

    @cached_property
    def hash_dependent(self) -> list[ast.expr]:
        return list(hash_dependent(self.project, self.module))


def _wrap_changes(project: Project) -> list[Change]:
    return wrap_changes(project, {} if project.fact(has_earlier_support) else project.fact(special_wraps))


def _timing_changes(project: Project, entry: EntryPoint, changes: list[Change]) -> list[Change]:
    signals = [change for module in entry.reach.modules for change in signal_changes(project, module)]
    threads = [change for module in entry.reach.modules for change in thread_changes(project, module)]
    return [*signals, *threads, *unsynchronized_changes(project, changes)]


def _is_exempt(project: Project, node: ast.AST) -> bool:
    """Whether code needs no edit: it has the ignore comment, or only one rank runs it already."""
    module = module_of(node)
    if RULE.is_silenced(module.line(getattr(node, "lineno", 1))) or inside_reporter(project, node):
        return True
    if any(is_support_call(project, call_taking(o)) for o in ancestors(node) if isinstance(o, ast.Lambda)):
        return True
    calls = (call for test, _ in conditions(node) for call in within(test, ast.Call))
    return any(last_name(call.func) == "rank" and is_support_call(project, call) for call in calls)


def _find(project: Project) -> Iterator[Diagnosis]:
    entries = [it for it in project.fact(entry_points) if not it.is_for_one_gpu]
    yield from unconverted_wraps(project, entries, RULE)
    yield from trainer_notes(project, entries)
    yield from convert_all(project, entries)


def convert_all(project: Project, entries: list[EntryPoint]) -> Iterator[Diagnosis]:
    survey = cache(partial(_Survey, project))
    for entry in entries:
        if all(RULE.is_silenced(module_of(wrap).line(wrap.lineno)) for wrap in entry.wraps):
            continue
        own = own_path(project, entry, partial(_is_harmless, project, entry))
        if refusals := _refusals(project, entry, own.obstacles):
            yield from refusals  # only these, or all of the script's own DDP code would be listed
        else:
            yield from _convert(project, entry, own, list(map(survey, entry.reach.modules)))


def _is_harmless(project: Project, entry: EntryPoint, node: ast.AST) -> bool:
    return node not in entry.reach or _is_exempt(project, node) or is_dead(project, entry.reach, node)


def _refusals(project: Project, entry: EntryPoint, obstacles: Iterable[Obstacle]) -> list[Diagnosis]:
    outcome = "is not safe under torchrun" if entry.is_converted else "keeps DataParallel"
    way_out = "To accept it" if entry.is_converted else "To convert the script regardless"
    way_out += ", end this line with `# migrate-ddp: ignore[data-parallel]`."
    return [
        Diagnosis(
            it.node,
            f"{entry.script.path} {outcome}: {it.reason}. {it.remedy} {way_out}",
        )
        for it in obstacles
        if not _is_harmless(project, entry, it.node)
    ]


def _is_due(project: Project, entry: EntryPoint, own: OwnPath, node: ast.AST) -> bool:
    return node in entry.reach and not _is_exempt(project, node) and node not in own.disabled


def _convert(
    project: Project, entry: EntryPoint, own: OwnPath, surveys: list[_Survey]
) -> Iterator[Diagnosis]:
    path = entry.script.path
    obstacles = [*entry_obstacles(project, entry), *(o for survey in surveys for o in survey.obstacles)]
    answers, questions = rank_queries(project, entry, own)
    obstacles = [it for it in (*obstacles, *questions) if it.node in entry.reach and not own.holds(it.node)]
    yield from (refusals := _refusals(project, entry, obstacles))
    if refusals and not entry.is_converted:
        return
    calls = [call for wrap in entry.wraps for call in wrapper_calls(project, wrap) if call in entry.reach]
    yield from _without_a_split(project, entry, calls)
    for test in left_to_the_arguments(project, entry):
        note = f"Under torchrun too, {path} uses this DataParallel only if `{text(test)}`."
        yield Diagnosis(test, note, is_note=True)
    if note := own_path_note(project, entry, own):
        yield Diagnosis(own.calls[0], note, is_note=True)
    needs_edits = entry.is_converted or not project.options.findings_only
    changes, whole = _conversion(project, entry, own, surveys, answers, calls) if needs_edits else ([], fix())
    if entry.is_converted:
        yield from (Diagnosis(change.node, f"Under torchrun, {change.fault}.", whole) for change in changes)
        return
    message = f"{path} runs this on DataParallel. The fix lets torchrun start it with one process per GPU."
    message += loading_note(filter(partial(_is_due, project, entry, own), project.fact(unshared_loaders)))
    needs = filter(None, map(project.fact(special_wraps).get, entry.wraps))
    if need := next((it for it in needs if it.helper == "DataParallel"), None):
        cause = f"{need.reason} ({location(need.node)})"
        message += f" It gets the wrapper that sums the gradients itself, since {cause}."
    converted = [wrap for wrap in entry.wraps if not is_foreign(project, wrap)]
    yield from (Diagnosis(wrap, message, whole) for wrap in converted)
    only, files = project.options.only, sorted({module_of(wrap).path for wrap in converted})
    if only is not None and files and only.isdisjoint(files):
        message = f"{path} keeps DataParallel: it wraps its model in {files[0]}, which is not to be edited."
        yield Diagnosis(entry.script.tree.body[0], message)


def _conversion(
    project: Project,
    entry: EntryPoint,
    own: OwnPath,
    surveys: list[_Survey],
    answers: list[Change],
    calls: list[ast.Call],
) -> tuple[list[Change], Fix]:
    """The changes that a script still needs, and the one fix that makes them all."""
    is_due = partial(_is_due, project, entry, own)
    changes = [
        *answers,
        *project.fact(_wrap_changes),
        # In a single-GPU script, which loops are sharded is known only after the conversion.
        *(project.fact(loader_changes) if entry.is_converted or not entry.is_for_one_gpu else ()),
        *condition_changes(project, entry, own.chosen_by),
    ]
    changes += one_gpu_changes(project, calls)
    changes += [change for survey in surveys for change in survey.changes]
    changes = [change for change in dict.fromkeys(changes) if is_due(change.node)]
    if entry.is_converted and not project.support_files:
        setups = project.calls_in(entry.script, words("ddp_support.setup"))
        changes += [renamed(call.func, "setup", f"{SUPPORT_FILE} is missing") for call in setups[:1]]
    skipping = skipping_code(entry, own)
    if skipping and entry.is_converted and not entry.script.calls("takes_own_path"):
        fault, setups = "setup() would start the process group first", entry.script.calls("setup")
        lines = (statement_of(call) for call in setups if is_support_call(project, call))
        changes += [Change(own.calls[0], fault, (Enclose(line, line, skipping),)) for line in lines]
    if not project.fact(has_earlier_support):
        changes += filter(lambda it: is_due(it.node), _timing_changes(project, entry, changes))
    edits = [edit for change in changes for edit in change.edits]
    edits += unused_imports(project, changes)
    if not entry.is_converted:
        share_hashes = any(is_due(node) for survey in surveys for node in survey.hash_dependent)
        edits = [*setup_edits(project, entry, changes, share_hashes, skipping), *edits]
    return changes, fix(*edits)


def _without_a_split(project: Project, entry: EntryPoint, calls: list[ast.Call]) -> Iterator[Diagnosis]:
    """Reports a script that keeps every wrap on one GPU: its results are right, but no faster."""
    reasons = [*listed_as_one(project, calls).items()]
    reasons += [(call, asks_for_one(project, switch)) for switch, call in guards_of_wraps(project, entry)]
    ones = {call: values[0] for call, values in reasons if values[0] and all(values)}
    if calls and ones.keys() >= set(calls):
        message = (
            f"{entry.script.path} splits no model: this asks for one GPU, so each rank would compute the "
            "whole batch. Ask for several GPUs here."
        )
        yield from (Diagnosis(value, message) for value in dict.fromkeys(ones.values()) if value)


RULE = Rule(
    name="data-parallel",
    group="ddp",
    title="Convert DataParallel to DistributedDataParallel",
    finds="""
        Scripts that run a model through `nn.DataParallel`, a subclass of it or its functional form, directly
        or in a file that they import. In a script that is converted already, it finds code added since that
        is not safe on several ranks.
    """,
    why="""
        DataParallel drives every GPU from one Python process and copies the model at each step. Under
        torchrun each GPU has a process of its own. Each one runs its chunk of the batch and receives the
        outputs of the others, so the batches, gradients, metrics and checkpoint keys stay the same. Files
        and output are written once. Plain `python` still uses DataParallel.
    """,
    error="",
    remedy="""
        The fix calls `setup()` at the start, replaces the wrapper, and passes loaders, devices, writes,
        logs, downloads, timestamps and seeds through `ddp_support.py`. See
        [the converted program](../converted-program.md).

        A script is converted whole or not at all. Where something in it is not safe, the finding names the
        line and the edit to make; `# migrate-ddp: ignore[data-parallel]` on that line converts the script
        regardless. On the line of the wrap, the same comment keeps DataParallel. A wrap in a notebook,
        in a test or in code that no script runs is left as it is, and listed in a note.
    """,
    example=Example(
        before="""
            import os

            import torch

            model = torch.nn.DataParallel(torch.nn.Linear(4, 2).cuda())
            model(torch.ones(8, 4)).sum().backward()
            os.mkdir("out")
            torch.save(model.state_dict(), "out/model.pt")
        """,
        after="""
            import os

            import torch
            import ddp_support as ddp

            ddp.setup()

            model = ddp.parallelize(torch.nn.Linear(4, 2).cuda())
            model(torch.ones(8, 4)).sum().backward()
            ddp.once(os.mkdir, "out")
            ddp.save(model.state_dict(), "out/model.pt")
        """,
        path="train.py",
    ),
    find=_find,
)

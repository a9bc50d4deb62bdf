"""Tries the likeliest commands on the original, until one trains."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from codemods.analysis.source.files import Source
from codemods.options import MAX_SOURCE_BYTES, SHELL_SUFFIXES
from migrate_ddp.errors import Refusal
from migrate_ddp.verify.sandbox import Sandbox
from migrate_ddp.verify.training import missing, reference, shortening
from migrate_ddp.verify.training.budget import Budget, OutOfTime
from migrate_ddp.verify.training.command import Command
from migrate_ddp.verify.training.finding.candidates import DEFAULTS, Candidate, candidates
from migrate_ddp.verify.training.finding.documented import DOCUMENT_SUFFIXES
from migrate_ddp.verify.training.runs import Runner

_MOST_TRIALS = 3


@dataclass(frozen=True)
class Found:
    candidate: Candidate
    runner: Runner | None
    """None if the original did not train with it."""
    reason: str = ""


def search(
    sandbox: Sandbox, base: str, commit: str, scripts: Collection[str], watched: Collection[str]
) -> Found | None:
    """If none trains, the likeliest command and what it lacks. None if no script trains at all."""
    if not scripts:
        return None
    files, failures = sandbox.repository.sources(base).files, list[Found]()
    # The original may not parse, and a branch that was made by hand has no DataParallel to go by.
    ranked = _candidates(sandbox, base, commit, scripts) or _candidates(sandbox, base, base, scripts)
    if not (ranked := [it for it in ranked if _is_runnable(it, files)]):
        return None
    if obstacle := sandbox.obstacle() or _why_unsafe(sandbox):
        return Found(ranked[0], None, obstacle)
    runner = Runner(sandbox, Command.parse(ranked[0].run, files), (), budget=Budget.of(sandbox.settings))
    hopeless: set[str] = set()
    for candidate in _varied(ranked):
        if candidate.script in hopeless:
            continue
        command = Command.parse(candidate.run, files)
        trial = replace(runner, command=command, watched=[*watched, command.script], done={})
        try:
            trial, original = shortening.shortened(trial, base, commit)
        except OutOfTime as error:
            failures.append(Found(candidate, None, str(error)))
            break
        if not (reason := reference.why_useless(trial, original)) and original.trace.first.steps:
            return Found(candidate, trial)
        failures.append(Found(candidate, None, reason or f"{command.script} made no training step."))
        if missing.package(original.trace):
            hopeless.add(candidate.script)
        if len(failures) == _MOST_TRIALS or (runner.budget and runner.budget.is_half_spent):
            break
    # A README's command may be out of date. The script's other commands then tell more.
    same_script = (it for it in failures if it.candidate.script == failures[0].candidate.script)
    return min(same_script, key=lambda it: "error: unrecognized arguments" in it.reason)


def _is_runnable(candidate: Candidate, files: Mapping[str, bytes]) -> bool:
    try:
        return Command.parse(candidate.run, files).script == candidate.script
    except Refusal:
        return False


def _why_unsafe(sandbox: Sandbox) -> str:
    if sandbox.equipment.protection:
        return ""
    return "Nothing here confines a run, so only a command that you give with --run is trained."


def _candidates(sandbox: Sandbox, base: str, commit: str, scripts: Collection[str]) -> list[Candidate]:
    """The commands are the original's, since the branch's shell scripts start torchrun."""
    repository = sandbox.repository
    tree = {
        path.removeprefix(repository.prefix): entry.sha
        for path, entry in repository.tree(base).items()
        if path.startswith(repository.prefix)
    }
    shas = {
        path: sha for path, sha in tree.items() if path.lower().endswith(DOCUMENT_SUFFIXES + SHELL_SUFFIXES)
    }
    contents = repository.blobs(shas.values())
    documents = [Source(path, contents[sha][:MAX_SOURCE_BYTES]) for path, sha in shas.items()]
    return candidates(repository.sources(commit), documents, tree, scripts, sandbox.settings.gpus)


def _varied(ranked: list[Candidate]) -> Iterator[Candidate]:
    """The best for each script and its defaults come first, since similar commands fail alike."""
    seen = set()
    later = []
    for candidate in ranked:
        if (kind := (candidate.script, candidate.source == DEFAULTS)) in seen:
            later.append(candidate)
        else:
            seen.add(kind)
            yield candidate
    yield from later[:1]

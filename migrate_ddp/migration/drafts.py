"""A migration as commits that belong to no branch until they have been verified."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from inspect import cleandoc
from typing import Any

from codemods.results import Finding, Note, Problem, Rewrite, RuleFixes
from codemods.rules import RULES
from codemods.rules.ddp.sharded_step import RULE as SHARDING
from migrate_ddp.git.branches import NewBranch, NumberedBranch
from migrate_ddp.git.repository import Repository
from migrate_ddp.migration.decisions import Decisions
from migrate_ddp.project import analysis, settings
from migrate_ddp.project.interpreter import Interpreter
from migrate_ddp.project.settings import Settings
from migrate_ddp.results import Change, Verification
from migrate_ddp.verify.training.command import Command


@dataclass(frozen=True)
class Draft:
    destination: NewBranch
    options: dict[str, Any]
    changes: tuple[Change, ...]
    withheld: tuple[Change, ...]
    """Fixes that were not applied, each as a commit beside the branch."""
    tip: str | None
    """None if nothing changes."""
    remaining: tuple[Finding, ...]
    problems: tuple[Problem, ...]
    entry_points: tuple[str, ...]
    training_scripts: tuple[str, ...]
    out_of_scope: tuple[Note, ...]
    branch: str | None = None
    not_sharded: tuple[Finding, ...] = ()
    """The training loops that `auto` left exact."""
    exact: "Callable[[], Draft] | None" = None
    """For a draft that is sharded on trial, makes the one to fall back on."""

    @property
    def base(self) -> str:
        return self.destination.base

    def published(self, verification: Verification) -> "Draft":
        """Make the branch. The verdict goes into the last change, so that it travels with it."""
        commits = [change.commit for change in self.changes]
        if commits:
            message = _message_with_verdict(self.changes[-1], verification)
            commits[-1] = self.destination.repository.reworded(commits[-1], message)
        branch = self.destination.place(commits, self.options)
        changes = (
            replace(it, commit=commit) for it, commit in zip(self.changes, branch.commits, strict=False)
        )
        return replace(self, changes=tuple(changes), tip=branch.tip, branch=branch.name)


def prepare(
    repository: Repository,
    chosen: Settings,
    interpreter: Interpreter,
    destination: NewBranch | None = None,
    decisions: Decisions | None = None,
) -> Draft:
    destination = destination or NumberedBranch(repository, chosen.branch)
    destination.require_possible()
    if chosen.run:
        # Refuses a malformed command before the work begins.
        Command.parse(chosen.run, repository.sources(destination.base).files)
    result = rewrite(repository, destination.base, chosen, interpreter, decisions)
    is_on_trial = chosen.strategy == "auto" and any(step.rule == SHARDING.name for step in result.steps)
    options = _options(repository, chosen, interpreter)

    def exact() -> Draft:
        draft = prepare(repository, replace(chosen, strategy="exact"), interpreter, destination, decisions)
        return replace(draft, options=options)

    last, changes = destination.base, []
    for step in result.steps:
        changes.append(_committed(repository, last, step))
        last = changes[-1].commit
    tip = destination.tip_after(last)
    if tip != last:  # a person's commits may have mended or moved what was left
        left = analysis.check(repository.sources(tip), chosen, interpreter)
        result = replace(result, remaining=left.findings, problems=left.problems, notes=left.notes)
    return Draft(
        destination=destination,
        options=options,
        changes=tuple(changes),
        withheld=tuple(_committed(repository, last, step) for step in result.withheld),
        tip=None if tip == destination.base else tip,
        remaining=result.remaining,
        problems=result.problems,
        entry_points=result.entry_points,
        training_scripts=result.training_scripts,
        out_of_scope=result.notes,
        not_sharded=result.not_sharded,
        exact=exact if is_on_trial else None,
    )


def rewrite(
    repository: Repository,
    base: str,
    chosen: Settings,
    interpreter: Interpreter,
    decisions: Decisions | None = None,
) -> Rewrite:
    sources = repository.sources(base)
    if decisions is None and not (decisions := Decisions(repository)).accepted:
        return analysis.rewrite(sources, chosen, interpreter)
    return decisions.noted_in(analysis.rewrite(sources, chosen, interpreter, decisions.choose))


def _committed(repository: Repository, parent: str, step: RuleFixes) -> Change:
    rule = RULES[step.rule]
    change = Change(rule.name, rule.title, cleandoc(rule.why), "", tuple(sorted(step.changes)), step.fixed)
    return replace(change, commit=repository.commit(parent, step.changes, _message(change)))


def _message(change: Change) -> str:
    return f"{change.title}\n\n{change.why}\n\nMigrate-DDP-Rule: {change.rule}\n"


def _message_with_verdict(last: Change, verification: Verification) -> str:
    warning = "[verification failed] " if verification.verdict == "failed" else ""
    machine = verification.machine
    where = f" ({machine.kind} GPUs: {machine.gpus})" if machine else ""
    return f"{warning}{_message(last)}Migrate-DDP-Verification: {verification.verdict}{where}\n"


def _options(repository: Repository, chosen: Settings, interpreter: Interpreter) -> dict[str, Any]:
    """What was asked for beyond the project's settings, for `review` to verify in the same way."""
    stored = asdict(settings.load(repository.project, {}))
    given = {name: value for name, value in asdict(chosen).items() if value != stored[name]}
    given = {name: value for name, value in given.items() if name not in settings.PERMISSIONS}
    return given | {"python": str(interpreter.executable)}

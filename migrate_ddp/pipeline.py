"""The main job: rewrite, commit, verify, report."""

import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from inspect import cleandoc
from pathlib import Path

from codemods.results import Rewrite, Step
from codemods.rules import RULES
from migrate_ddp import analysis
from migrate_ddp.errors import Refusal
from migrate_ddp.interpreter import Interpreter
from migrate_ddp.progress import Progress
from migrate_ddp.report import store
from migrate_ddp.report.model import Change, Report, Verification
from migrate_ddp.report.wording import some
from migrate_ddp.repository import Repository
from migrate_ddp.settings import Settings
from migrate_ddp.verify.sandbox import Sandbox
from migrate_ddp.verify.tests import verify_by_tests


@dataclass(frozen=True)
class Job:
    repository: Repository
    settings: Settings
    interpreter: Interpreter
    progress: Progress


def migrate(job: Job, verify: bool = True) -> Report:
    base = job.repository.commit_of("HEAD")
    job.repository.require_new_branch(job.settings.branch)
    with job.progress("Analysing and rewriting"):
        rewrite = analysis.rewrite(job.repository.sources(base), job.settings, job.interpreter)
    return deliver(job, base, rewrite, verify)


def deliver(job: Job, base: str, rewrite: Rewrite, verify: bool = True) -> Report:
    """Commit the steps on `base`, verify them, make the branch and store the report.

    The branch comes last, so a run that is killed leaves none and can simply be repeated.
    """
    repository, branch = job.repository, job.settings.branch
    changes = list(_commit_steps(repository, base, rewrite.steps))
    with _sandbox(job) as sandbox:
        if changes and verify:
            verification = verify_by_tests(sandbox, base, changes[-1].commit, rewrite.entry_points)
        else:
            verification = Verification.impossible(
                "--no-verify was given." if changes else "Nothing changed."
            )
        if changes:
            changes[-1] = _marked(repository, changes[-1], verification)
            repository.create_branch(branch, changes[-1].commit)
        report = Report(
            project=str(repository.project),
            base=base,
            branch=branch if changes else None,
            commit=changes[-1].commit if changes else None,
            changes=tuple(changes),
            remaining=rewrite.remaining,
            problems=rewrite.problems,
            launch_commands=_launch_commands(rewrite.entry_points, job.settings.gpus),
            verification=verification,
            notes=_notes(repository, sandbox),
            folder=str(repository.report_folder(branch, "migrate")),
        )
        store.save(report, sandbox.logs)
    return report


def verify(job: Job, base_name: str | None) -> Report:
    """Compare a branch, whoever made it, with `base_name` or else with where it left HEAD."""
    repository, branch = job.repository, job.settings.branch
    commit = repository.commit_of(branch)
    base = repository.commit_of(base_name or "HEAD")
    if base_name is None:
        base = repository.git("merge-base", base, commit)
    if base == commit:
        raise Refusal(f"{branch} adds nothing to {base_name or 'HEAD'}; name the original with --base")
    with job.progress("Analysing"):
        left = analysis.check(repository.sources(commit), job.settings, job.interpreter)
        original = analysis.rewrite(repository.sources(base), job.settings, job.interpreter)
    converted = not any(finding.group == "ddp" and finding.fix for finding in left.findings)
    entry_points = original.entry_points if converted else ()
    with _sandbox(job) as sandbox:
        verification = verify_by_tests(sandbox, base, commit, entry_points)
        report = Report(
            project=str(repository.project),
            base=base,
            branch=branch,
            commit=commit,
            changes=(),
            remaining=left.findings,
            problems=left.problems,
            launch_commands=_launch_commands(entry_points, job.settings.gpus),
            verification=verification,
            notes=_notes(repository, sandbox),
            folder=str(repository.report_folder(branch, "verify")),
        )
        store.save(report, sandbox.logs)
    return report


@contextmanager
def _sandbox(job: Job) -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory(prefix="migrate-ddp-", ignore_cleanup_errors=True) as scratch:
        yield Sandbox(job.repository, job.settings, job.interpreter, job.progress, Path(scratch).resolve())


def _commit_steps(repository: Repository, parent: str, steps: Sequence[Step]) -> Iterator[Change]:
    for step in steps:
        rule = RULES[step.rule]
        change = Change(
            rule.name, rule.title, cleandoc(rule.why), "", tuple(sorted(step.changes)), step.fixed
        )
        parent = repository.commit(parent, step.changes, _message(change))
        yield replace(change, commit=parent)


def _message(change: Change) -> str:
    return f"{change.title}\n\n{change.why}\n\nMigrate-DDP-Rule: {change.rule}\n"


def _marked(repository: Repository, last: Change, verification: Verification) -> Change:
    """The verdict goes into the last commit, so that it travels with the branch."""
    warning = "[verification failed] " if verification.verdict == "failed" else ""
    machine = verification.machine
    where = f" ({machine.kind} GPUs: {machine.gpus})" if machine else ""
    message = f"{warning}{_message(last)}Migrate-DDP-Verification: {verification.verdict}{where}\n"
    return replace(last, commit=repository.reworded(last.commit, message))


def _launch_commands(entry_points: Sequence[str], gpus: int) -> tuple[str, ...]:
    def target(path: str) -> list[str]:
        if path.endswith("/__main__.py"):
            return ["-m", path.removesuffix("/__main__.py").removeprefix("src/").replace("/", ".")]
        return [f"./{path}" if path.startswith("-") else path]

    return tuple(
        shlex.join(["torchrun", "--nproc-per-node", str(gpus), *target(path)]) for path in entry_points
    )


def _notes(repository: Repository, sandbox: Sandbox) -> tuple[str, ...]:
    notes = []
    if uncommitted := repository.uncommitted():
        notes.append(f"Uncommitted changes were left out: {some(uncommitted)}.")
    if sandbox.left_out:
        notes.append(
            f"The tests ran without {some(sorted(sandbox.left_out))}, which could not be copied or would "
            f"exceed copy-limit-mb = {sandbox.settings.copy_limit_mb}. The link setting shares large data."
        )
    return tuple(notes)

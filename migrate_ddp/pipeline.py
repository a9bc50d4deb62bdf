"""The main job: rewrite, commit, verify, report."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from migrate_ddp import analysis, drafts, interpreter, scratch, strategies
from migrate_ddp.drafts import Draft
from migrate_ddp.errors import Refusal
from migrate_ddp.interpreter import Interpreter
from migrate_ddp.progress import Progress
from migrate_ddp.report import store
from migrate_ddp.report.model import Report, Verification
from migrate_ddp.report.wording import some
from migrate_ddp.repository import Repository
from migrate_ddp.settings import PERMISSIONS, Settings
from migrate_ddp.verify.checks import Checks
from migrate_ddp.verify.sandbox import Sandbox
from migrate_ddp.verify.training.command import target_of, torchrun


@dataclass(frozen=True)
class Job:
    repository: Repository
    settings: Settings
    interpreter: Interpreter
    progress: Progress


def migrate(job: Job, verify: bool = True, draft: Draft | None = None) -> Report:
    """The branch is created last, so a run that is killed leaves none and can simply be repeated."""
    repository = job.repository
    if draft is None:
        with job.progress("Analysing and rewriting"):
            draft = drafts.prepare(repository, job.settings, job.interpreter)
    with _sandbox(job) as sandbox:
        checks = Checks(sandbox, draft.base)
        draft, strategy = strategies.settle(draft, job.settings, checks if verify else None)
        if draft.tip and verify:
            verification = checks.all(draft.tip, draft.entry_points)
        else:
            verification = Verification.impossible(
                "--no-verify was given." if draft.tip else "Nothing changed."
            )
        draft = draft.published(verification)
        report = Report(
            project=str(repository.project),
            base=draft.base,
            branch=draft.branch,
            commit=draft.tip,
            changes=draft.changes,
            remaining=draft.remaining,
            problems=draft.problems,
            launch_commands=_launch_commands(draft.entry_points, job.settings),
            verification=verification,
            notes=_notes(repository, sandbox),
            folder=str(repository.report_folder(draft.branch or job.settings.branch, "migrate")),
            verify_commands=_verify_commands(job, draft.branch or "", draft.entry_points, verification),
            withheld=draft.withheld,
            checked_out=bool(draft.branch and repository.checkouts_of(draft.branch)),
            strategy=strategy,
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
        verification = Checks(sandbox, base).all(commit, entry_points)
        report = Report(
            project=str(repository.project),
            base=base,
            branch=branch,
            commit=commit,
            changes=(),
            remaining=left.findings,
            problems=left.problems,
            launch_commands=_launch_commands(entry_points, job.settings),
            verification=verification,
            notes=_notes(repository, sandbox),
            folder=str(repository.report_folder(branch, "verify")),
            verify_commands=_verify_commands(job, branch, entry_points, verification),
        )
        store.save(report, sandbox.logs)
    return report


@contextmanager
def _sandbox(job: Job) -> Iterator[Sandbox]:
    # Another node sees the repository, but not this machine's temporary folder.
    shared = job.repository.git_folder if job.settings.launcher else None
    with scratch.folder(shared) as folder:
        yield Sandbox(job.repository, job.settings, job.interpreter, job.progress, folder)


def _launch_commands(entry_points: Sequence[str], settings: Settings) -> tuple[str, ...]:
    start = torchrun(settings.gpus, settings.run)
    return tuple(shlex.join([*start, *target_of(path)]) for path in entry_points)


def _verify_commands(
    job: Job, branch: str, entry_points: Sequence[str], done: Verification
) -> tuple[str, ...]:
    start = ["migrate-ddp", "verify", str(job.repository.project)]
    start += ["--branch", branch] if branch != Settings.branch else []
    start += ["--gpus", str(job.settings.gpus)] if job.settings.gpus != Settings.gpus else []
    start += ["--launcher", job.settings.launcher] if job.settings.launcher else []
    start += [f"--{it.replace('_', '-')}" for it in PERMISSIONS if getattr(job.settings, it)]
    if entry_points and job.interpreter != interpreter.choose(None):
        start += ["--python", str(job.interpreter.executable)]
    compared = done.training.script if done.training else ""
    calls = (shlex.join(target_of(path)) for path in entry_points if path != compared)
    return tuple(shlex.join([*start, "--run", f"{call} ARGS"]) for call in calls)


def _notes(repository: Repository, sandbox: Sandbox) -> tuple[str, ...]:
    notes = []
    if uncommitted := repository.uncommitted():
        notes.append(f"Uncommitted changes were left out: {some(uncommitted)}.")
    if sandbox.copy.left_out:
        notes.append(
            f"The runs went without {some(sorted(sandbox.copy.left_out))}, which could not be copied or "
            f"would exceed copy-limit-mb = {sandbox.settings.copy_limit_mb}. The link setting shares them."
        )
    return tuple(notes)

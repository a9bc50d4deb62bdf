"""The main job: rewrite, commit, verify, report."""

import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from migrate_ddp import analysis, drafts
from migrate_ddp.drafts import Draft
from migrate_ddp.errors import Refusal
from migrate_ddp.interpreter import Interpreter
from migrate_ddp.progress import Progress
from migrate_ddp.report import store
from migrate_ddp.report.model import Report, Verification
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


def migrate(job: Job, verify: bool = True, draft: Draft | None = None) -> Report:
    """The branch is created last, so a run that is killed leaves none and can simply be repeated."""
    repository = job.repository
    if draft is None:
        with job.progress("Analysing and rewriting"):
            draft = drafts.prepare(repository, job.settings, job.interpreter)
    with _sandbox(job) as sandbox:
        if draft.tip and verify:
            verification = verify_by_tests(sandbox, draft.base, draft.tip, draft.entry_points)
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
            launch_commands=_launch_commands(draft.entry_points, job.settings.gpus),
            verification=verification,
            notes=_notes(repository, sandbox),
            folder=str(repository.report_folder(draft.branch or job.settings.branch, "migrate")),
            withheld=draft.withheld,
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

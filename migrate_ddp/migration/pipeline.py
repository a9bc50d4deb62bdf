"""The main job: rewrite, commit, verify, report."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from posixpath import basename

from codemods.analysis.inference.project import SUPPORT_FILE
from migrate_ddp.errors import Refusal
from migrate_ddp.git.branches import latest
from migrate_ddp.git.repository import Repository
from migrate_ddp.migration import drafts, strategies
from migrate_ddp.migration.drafts import Draft
from migrate_ddp.progress import Progress
from migrate_ddp.project import analysis, interpreter, scratch
from migrate_ddp.project.discovery import Sources
from migrate_ddp.project.interpreter import Interpreter
from migrate_ddp.project.settings import PERMISSIONS, Settings
from migrate_ddp.report import store
from migrate_ddp.report.checkout_lines import CheckoutLines
from migrate_ddp.results import Evidence, Report, Verification
from migrate_ddp.verify.checks import Checks
from migrate_ddp.verify.sandbox import Sandbox
from migrate_ddp.verify.starts.ways import Way, Ways
from migrate_ddp.verify.training import coverage
from migrate_ddp.verify.training.command import torchrun
from migrate_ddp.wording import count, some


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
        verification = _with_next_commands(job, draft.branch, verification, checks)
        # A run that made no branch must not replace the report of one that an earlier run made.
        kind = "migrate" if draft.branch or not repository.branch_tip(job.settings.branch) else "unchanged"
        sources = repository.sources(draft.tip or draft.base)
        ways = _ways(job, sources, draft.entry_points, checks)
        lines = CheckoutLines(repository.project, sources.files)
        report = Report(
            project=str(repository.project),
            base=draft.base,
            branch=draft.branch,
            commit=draft.tip,
            changes=draft.changes,
            remaining=lines.of(draft.remaining),
            problems=lines.of(draft.problems),
            launch_commands=_launch_commands(ways, job.settings),
            verification=verification,
            notes=_notes(repository, sandbox, verification),
            folder=str(repository.report_folder(draft.branch or job.settings.branch, kind)),
            verify_commands=_verify_commands(job, draft.branch or "", ways, verification),
            withheld=draft.withheld,
            checked_out=bool(draft.branch and repository.checkouts_of(draft.branch)),
            strategy=strategy,
            out_of_scope=lines.of(draft.out_of_scope),
            training_scripts=draft.training_scripts,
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
    if base == commit and job.settings.own_path is None:
        raise Refusal(f"{branch} adds nothing to {base_name or 'HEAD'}; name the original with --base")
    with job.progress("Analysing"):
        sources = repository.sources(commit)
        left = analysis.check(sources, job.settings, job.interpreter)
        support = (content for path, content in sources.files.items() if basename(path) == SUPPORT_FILE)
        settings = replace(job.settings, single_gpu=any(b"def distribute(" in it for it in support))
        original = analysis.rewrite(repository.sources(base), settings, job.interpreter)
    converted = not any(finding.group == "ddp" and finding.fix for finding in left.findings)
    entry_points = original.entry_points if converted else ()
    with _sandbox(job) as sandbox:
        checks = Checks(sandbox, base)
        verification = _with_next_commands(job, branch, checks.all(commit, entry_points), checks)
        ways = _ways(job, sources, entry_points, checks)
        lines = CheckoutLines(repository.project, sources.files)
        report = Report(
            project=str(repository.project),
            base=base,
            branch=branch,
            commit=commit,
            changes=(),
            remaining=lines.of(left.findings),
            problems=lines.of(left.problems),
            launch_commands=_launch_commands(ways, job.settings),
            verification=verification,
            notes=(
                *_history_notes(repository, base, commit, verification),
                *_notes(repository, sandbox, verification),
            ),
            folder=str(repository.report_folder(branch, "verify")),
            verify_commands=_verify_commands(job, branch, ways, verification),
            out_of_scope=lines.of(left.notes),
            training_scripts=original.training_scripts if converted else (),
        )
        store.save(report, sandbox.logs)
    return report


@contextmanager
def _sandbox(job: Job) -> Iterator[Sandbox]:
    # Another node sees the repository, but not this machine's temporary folder.
    shared = job.repository.git_folder if job.settings.launcher else None
    with scratch.folder(shared) as folder:
        yield Sandbox(job.repository, job.settings, job.interpreter, job.progress, folder)


def _ways(job: Job, sources: Sources, entry_points: Sequence[str], checks: Checks) -> dict[str, Way]:
    """How each script was started, or else how the repository seems to start it."""
    likely = cache(lambda: Ways(sources, job.settings.run))
    return {path: checks.ways.get(path) or likely().to_start(path)[0] for path in entry_points}


def _launch_commands(ways: dict[str, Way], settings: Settings) -> tuple[str, ...]:
    return tuple(way.command(torchrun(settings.gpus, settings.run)) for way in ways.values())


def _verify_command(job: Job, branch: str, *more: str) -> str:
    """The command that verifies the branch again with the options of this run."""
    start = ["migrate-ddp", "verify", str(job.repository.project)]
    is_found = branch == latest(job.repository, Settings.branch) and job.settings.branch == Settings.branch
    start += [] if is_found else ["--branch", branch]
    start += ["--gpus", str(job.settings.gpus)] if job.settings.gpus != Settings.gpus else []
    start += ["--launcher", job.settings.launcher] if job.settings.launcher else []
    start += [f"--{it.replace('_', '-')}" for it in PERMISSIONS if getattr(job.settings, it)]
    if job.interpreter != interpreter.choose(None):
        start += ["--python", str(job.interpreter.executable)]
    start += ["--patch", str(job.settings.patch_file)] if job.settings.patch else []
    return shlex.join([*start, *more])


def _verify_commands(job: Job, branch: str, ways: dict[str, Way], done: Verification) -> tuple[str, ...]:
    compared = done.training.script if done.training else ""
    calls = (way.command(()) for path, way in ways.items() if path != compared)
    return tuple(_verify_command(job, branch, "--run", f"{call} ARGS") for call in calls)


def _with_next_commands(job: Job, branch: str | None, done: Verification, checks: Checks) -> Verification:
    """Gives each check the command that would improve its verdict."""
    run = checks.found.candidate.run if checks.found else job.settings.run
    again = ["--run", run] if run else []

    def improved(it: Evidence) -> Evidence:
        if it.next_command or not branch:
            return it
        if it.verdict == "failed":  # for after a fix
            return replace(it, next_command=_verify_command(job, branch, *again))
        if it.name == coverage.NAME and any(coverage.NOT_REACHED in gap for gap in it.gaps):
            steps = "--steps", str(5 * job.settings.steps)
            return replace(it, next_command=_verify_command(job, branch, *again, *steps))
        if it.name == "training" and (not done.training or done.training.stand_ins or checks.found):
            return replace(it, next_command=_verify_command(job, branch, "--run", run))
        if it.name == "tests" and it.verdict == "not verified" and not (done.test_command or run):
            return replace(it, next_command=_verify_command(job, branch, "--test", "COMMAND"))
        return it

    return replace(done, evidence=tuple(map(improved, done.evidence)))


def _history_notes(repository: Repository, base: str, commit: str, done: Verification) -> Iterator[str]:
    if newer := int(repository.git("rev-list", "--count", "HEAD", f"^{base}", f"^{commit}")):
        yield (
            f"HEAD has {count(newer, 'commit')} that neither side of this comparison has. "
            "Run `migrate-ddp migrate` again to include them."
        )
    subjects = repository.git("log", "--no-show-signature", "--format=%s", f"{base}..{commit}")
    if "[verification failed]" in subjects and done.verdict in ("passed", "partly verified"):
        yield "This verdict replaces the failure that a commit of the branch still records."


def _notes(repository: Repository, sandbox: Sandbox, done: Verification) -> tuple[str, ...]:
    notes = []
    if failing := [test.name for test in done.tests if test.effect == "still failing"]:
        notes.append(f"{count(len(failing), 'test')} failed in the original too: {some(failing)}.")
    if uncommitted := repository.uncommitted():
        notes.append(f"Uncommitted changes were left out: {some(uncommitted)}.")
    if sandbox.copy.left_out:
        notes.append(
            f"The runs went without {some(sorted(sandbox.copy.left_out))}, which could not be copied or "
            f"would exceed copy-limit-mb = {sandbox.settings.copy_limit_mb}. The link setting shares them."
        )
    return tuple(notes)

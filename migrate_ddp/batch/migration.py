"""One repository of a batch, from its location to its result."""

import hashlib
import json
import os
import shutil
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from migrate_ddp.batch import clones, gpus
from migrate_ddp.batch.pool import Step
from migrate_ddp.batch.results import Result
from migrate_ddp.batch.targets import Target
from migrate_ddp.errors import Refusal
from migrate_ddp.git.command import without_credentials
from migrate_ddp.git.publishing import Publisher
from migrate_ddp.git.repository import Repository, is_url
from migrate_ddp.migration import drafts, pipeline
from migrate_ddp.migration.decisions import Decisions
from migrate_ddp.migration.pipeline import Job
from migrate_ddp.progress import Progress, Update
from migrate_ddp.project import interpreter, records, settings
from migrate_ddp.report.checkout_lines import CheckoutLines
from migrate_ddp.results import Report

Tell = Callable[[Step], None]

# A window that asks for a password would hold a worker until its time limit.
_NO_DIALOGS = {"GIT_ASKPASS": "", "SSH_ASKPASS_REQUIRE": "never", "GCM_INTERACTIVE": "never"}

chosen_interpreter = cache(interpreter.choose)


@dataclass(frozen=True)
class Plan:
    """What holds for every repository of a batch."""

    output: Path
    dry_run: bool
    verify: bool
    push: bool
    pull_request: bool
    tool_version: str

    @property
    def state(self) -> Path:
        return self.output / ".batch"

    def migrate(self, target: Target, tell: Tell) -> Result:
        os.environ.update(_NO_DIALOGS)
        blank = Result(target.name, target.shown)
        return _guarded(blank, lambda: self._migrate(target, blank, tell))

    def _migrate(self, target: Target, result: Result, tell: Tell) -> Result:
        url, folder = target.location if is_url(target.location) else None, Path(target.location)
        if url:
            tell(Step("Fetching"))
            folder = clones.up_to_date(url, self.output / "clones" / target.slug)
        tell(Step("Analysing and rewriting"))
        job = _job(folder, target.options, _progress(tell))
        repository, base = job.repository, job.repository.commit_of("HEAD")
        result = replace(result, project=None if url and self.dry_run else str(repository.project), base=base)
        if self.dry_run:
            rewrite = drafts.rewrite(repository, base, job.settings, job.interpreter)
            lines = CheckoutLines(repository.project, rewrite.changes)
            return result.of_survey(
                replace(rewrite, remaining=lines.of(rewrite.remaining), notes=lines.of(rewrite.notes))
            )

        file, verify = self.state / f"{target.slug}.json", self.verify and target.options.get("verify", True)
        fingerprint, record = self._fingerprint(job, base, verify), records.read(file)
        if record.get("fingerprint") == fingerprint and self._still_there(Result(**record["result"]), job):
            result = replace(Result(**record["result"]), name=target.name, reused=True)
        else:
            report = self._afresh(job, verify, tell)
            result = replace(result.of_report(report), report=f"reports/{target.slug}.html")
            shutil.copyfile(Path(result.folder or "", "report.html"), self.output / str(result.report))
            record = {"fingerprint": fingerprint, "result": asdict(result), "commit": report.commit}
            records.write(file, record)
        wish = "pull request" if self.pull_request else "push"
        if result.branch and (self.push or self.pull_request) and record.get("shared") != wish:
            tell(Step("Pushing"))
            result = _guarded(result, lambda: self._shared(result, repository, url))
            if not result.error:
                records.write(file, record | {"result": asdict(result), "shared": wish})
        if result.branch and record.get("commit") not in (None, repository.branch_tip(result.branch)):
            return result.of_moved_branch()
        if result.branch:
            later = repository.report_folder(result.branch, "verify") / "report.json"
            if later.exists() and later.stat().st_mtime > file.stat().st_mtime:
                return result.of_later_verification(json.loads(later.read_bytes()), record.get("commit"))
        return result

    def _afresh(self, job: Job, verify: bool, tell: Tell) -> Report:
        draft = drafts.prepare(job.repository, job.settings, job.interpreter)
        if not (verify and draft.tip) or job.settings.launcher:
            return pipeline.migrate(job, verify, draft)
        with gpus.reserved(job.settings.gpus, job.interpreter, self.state, tell):
            return pipeline.migrate(job, verify, draft)

    def _shared(self, result: Result, repository: Repository, url: str | None) -> Result:
        sharing = Publisher(repository, self.pull_request, url)
        return replace(result, shared=sharing.share(Path(result.folder or "")))

    def _fingerprint(self, job: Job, base: str, verify: bool) -> str:
        facts = [self.tool_version, base, verify, job.interpreter.executable]
        facts += [asdict(job.settings), Decisions(job.repository).accepted]
        if (patch := job.settings.patch_file) and patch.is_file():
            facts.append(patch.read_bytes().hex())
        return hashlib.sha256(json.dumps(facts, default=str, sort_keys=True).encode()).hexdigest()

    def _still_there(self, result: Result, job: Job) -> bool:
        has_branch = result.branch is None or result.branch in job.repository.branches()
        return has_branch and (self.output / str(result.report)).exists()


def _job(project: Path, options: dict[str, Any], progress: Progress) -> Job:
    repository = Repository(project)
    overrides = {name: value for name, value in options.items() if name not in ("python", "verify")}
    chosen = settings.load(repository.project, overrides)
    return Job(repository, chosen, chosen_interpreter(options.get("python")), progress)


def _guarded(result: Result, work: Callable[[], Result]) -> Result:
    try:
        return work()
    except (Refusal, OSError) as error:
        cause = str(error)
    except Exception:
        cause = f"this is a bug in migrate-ddp\n{traceback.format_exc()}"
    return replace(result, outcome="failed", error=without_credentials(cause))


def _progress(tell: Tell) -> Progress:
    @contextmanager
    def progress(step: str) -> Iterator[Update]:
        tell(Step(step))
        yield lambda detail: tell(Step(f"{step} ({detail})"))

    return progress

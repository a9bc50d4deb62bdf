"""A whole batch: its folder, its workers and its summary."""

import fcntl
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from rich.console import Console

from codemods import engine
from migrate_ddp.batch import migration
from migrate_ddp.batch.display import Display
from migrate_ddp.batch.migration import Plan
from migrate_ddp.batch.pool import Ended, Pool
from migrate_ddp.batch.results import Result, Summary
from migrate_ddp.batch.targets import Target, Targets
from migrate_ddp.errors import Refusal
from migrate_ddp.git.publishing import require_gh
from migrate_ddp.project import scratch
from migrate_ddp.report import html
from migrate_ddp.wording import some

_LOCK_PATIENCE_SECONDS = 10


@contextmanager
def folder(output: Path, dry_run: bool) -> Iterator[Path]:
    """The folder that a batch has to itself. A dry run needs one only for its clones."""
    if dry_run:
        with scratch.folder() as temporary:
            yield temporary
        return
    output = output.absolute()
    if output.exists() and not (output / ".batch").exists() and any(output.iterdir()):
        raise Refusal(f"{output} holds other files. Name a new or empty folder with --output.")
    for name in (".batch", "reports"):
        (output / name).mkdir(parents=True, exist_ok=True)
    (output / ".gitignore").write_text("*\n")
    with open(output / ".batch" / "running", "w") as lock:
        # The workers of a batch that was killed hold the lock until they have cleaned up.
        for _ in range(_LOCK_PATIENCE_SECONDS * 10):
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.1)
        else:
            raise Refusal(f"another batch is running in {output}")
        for name in ("summary.html", "summary.json"):  # an interrupted run must not leave an old one
            (output / name).unlink(missing_ok=True)
        yield output


def run(found: Targets, plan: Plan, jobs: int, time_limit: int) -> Summary:
    if plan.pull_request:
        require_gh()
    targets = list(found)
    results: dict[int, Result] = {}
    pool = Pool(plan.migrate, jobs, time_limit)
    with (
        _prepared_for_forks(targets),
        Display([target.name for target in targets], Console(stderr=True)) as display,
        closing(pool.run(targets, display.show_steps)) as answers,
    ):
        for number, answer in answers:
            if isinstance(answer, Ended):
                answer = Result(targets[number].name, targets[number].shown, error=answer.cause)
            results[number] = answer
            display.show_result(answer)
    others = [str(path) for path in found.passed_over]
    notes = [f"Left out, because they are not git repositories: {some(others, 10)}."] if others else []
    return Summary([results[number] for number in sorted(results)], notes, plan.dry_run)


@contextmanager
def _prepared_for_forks(targets: Sequence[Target]) -> Iterator[None]:
    """Do once what every worker would do again."""
    for python in {target.options.get("python") for target in targets}:
        with suppress(Refusal):  # its repositories report that
            migration.chosen_interpreter(python)
    engine.load()
    html.load()
    try:
        yield
    finally:
        migration.chosen_interpreter.cache_clear()

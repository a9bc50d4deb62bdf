"""Which converted lines a run left out, and why."""

from migrate_ddp import progress
from migrate_ddp.git.repository import Repository
from migrate_ddp.project import interpreter, scratch, settings
from migrate_ddp.results import Training
from migrate_ddp.verify.sandbox import Sandbox
from migrate_ddp.verify.training import coverage
from tests.app.helpers import git, with_branch, write

SCRIPT = '''\
"""A docstring."""
from __future__ import annotations
import sys, parts
assert __doc__ == "A docstring." and __name__ == "__main__" and parts.used.__doc__ == "Another."
resume = False
if resume:
    print("before")
    print(OLD)
elif len(sys.argv) > 5: print(OLD)
else:
    parts.used(OLD)
try:
    print(
        OLD,
    )
except KeyboardInterrupt:
    print(OLD)
sys.exit(7)
print(OLD)
'''
PARTS = '''\
def used(value):
    """Another."""
    return OLD

def export():
    return OLD
'''
FILES = {"train.py": SCRIPT, "parts.py": PARTS, "other.py": "print(OLD)\n"}


def test_lines_that_never_ran_are_named_with_their_condition(project, tmp_path):
    with_branch(project, *({name: it.replace("OLD", new) for name, it in FILES.items()} for new in "12"))
    write(project, {"parts.py": "# The patch moves every line.\n" + PARTS.replace("OLD", "1")})
    write(tmp_path, {"moves.patch": (git(project, "diff") + "\n").encode()})
    repository = Repository(project)
    chosen = settings.load(project, {"patch": str(tmp_path / "moves.patch")})
    base, commit = map(repository.commit_of, ("main", "migrate-ddp"))
    with scratch.folder() as folder:
        sandbox = Sandbox(repository, chosen, interpreter.choose(None), progress.when_slow, folder)
        lines = coverage.Coverage(sandbox, base, commit)
        with lines.recorded():
            run = sandbox.run(commit, "python train.py", "log", FILES, {})
        assert run.exit.status == 7, (sandbox.logs / "log").read_text()
        training = lines.added_to(Training("", "", "", script="train.py"), run.executed)
    [evidence] = coverage.evidence(training)
    assert (evidence.verdict, evidence.summary) == (
        "partly verified",
        "5 of the 9 that train.py uses never ran.",
    )
    assert evidence.gaps == (
        "parts.py:6: in `export()`, which was not called.",
        "train.py:8: only if `resume`.",
        "train.py:9: only if `len(sys.argv) > 5`.",
        "train.py:19: beyond the point that the run reached.",
        "And 1 more line, which report.html lists with the training.",
    )
    assert training.lines_not_run[3].reason == "only in `except KeyboardInterrupt`"

"""`python benchmarks/batch.py FOLDER` measures `batch --no-verify` on the repositories in a folder.

It compares the batch's CPU time, without git's, with that of `ast.parse` on the same files. Then it kills a
second batch halfway, runs it again, and compares the trees. Both work on temporary copies.
"""

import ast
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

from migrate_ddp.git.repository import Repository

# Each worker notes the CPU time of the processes that it started, which are all git.
_BATCH = """
import os, sys
from migrate_ddp.batch.migration import Plan
from migrate_ddp.cli import main

def migrate(*arguments, original=Plan.migrate):
    result = original(*arguments)
    with open("git-seconds", "a") as file:
        print(sum(os.times()[2:4]), file=file)
    return result

Plan.migrate = migrate
main(["batch", "lab", "--no-verify", "--format=json"])
"""


def copied(folder: Path, work: Path) -> list[Repository]:
    shutil.copytree(folder, work / "lab", symlinks=True)
    return [Repository(path.parent) for path in sorted(work.glob("lab/*/.git"))]


def start(work: Path) -> "subprocess.Popen[bytes]":
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", _BATCH], cwd=work, stdout=pipe, stderr=pipe)


def trees(repositories: list[Repository]) -> dict[str, str]:
    return {it.top.name: it.git("for-each-ref", "--format=%(refname) %(tree)") for it in repositories}


def parse_seconds(sources: list[bytes]) -> float:
    warnings.simplefilter("ignore")
    before = time.process_time()
    for source in sources:
        with suppress(SyntaxError, ValueError):
            ast.parse(source)
    return time.process_time() - before


def measure(folder: Path, work: Path) -> dict[str, str]:
    repositories = copied(folder, work)
    files = (item for repository in repositories for item in repository.sources("HEAD").files.items())
    sources = [content for path, content in files if path.endswith(".py")]
    parsing = sorted(parse_seconds(sources) for _ in range(3))[1]
    before, started = sum(os.times()[2:4]), time.monotonic()
    summary = json.loads(start(work).communicate()[0])
    total, wall = sum(os.times()[2:4]) - before, time.monotonic() - started
    git = sum(map(float, (work / "git-seconds").read_text().split()))
    lines = sum(source.count(b"\n") for source in sources)
    print(f"{len(repositories)} repositories, {len(sources)} Python files, {lines} lines")
    print({outcome: len(names) for outcome, names in summary["groups"].items()})
    print(f"ast.parse: {parsing:.2f} s of CPU (median of 3)")
    print(f"batch: {total - git:.1f} s of CPU, {(total - git) / parsing:.1f} times ast.parse")
    print(f"git: {git:.1f} s of CPU; wall clock: {wall:.1f} s")
    return trees(repositories)


def kill_and_rerun(folder: Path, work: Path) -> dict[str, str]:
    repositories = copied(folder, work)
    with start(work) as batch:
        assert batch.stderr
        for _ in range(len(repositories) // 2):
            batch.stderr.readline()
        batch.kill()
    summary = json.loads(start(work).communicate()[0])
    print(f"killed and rerun: {sum(it['reused'] for it in summary['repositories'])} results were reused")
    return trees(repositories)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        whole = measure(Path(sys.argv[1]), Path(first))
        resumed = kill_and_rerun(Path(sys.argv[1]), Path(second))
    different = [name for name in whole if whole[name] != resumed[name]]
    print("repositories whose branches or trees differ:", ", ".join(different) or "none")
    sys.exit(bool(different))

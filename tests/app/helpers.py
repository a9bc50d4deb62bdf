import json
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

from click.testing import CliRunner

from migrate_ddp.cli import main

CORPUS = Path(__file__).parents[2] / "corpus"
COMMAND = [sys.executable, "-m", "migrate_ddp"]

BROKEN = """\
import torch.nn.functional as F


def error(output, target):
    loss = F.mse_loss(output, target)
    return loss.data[0]
"""
FIXED = BROKEN.replace(".data[0]", ".item()")

# Lets a suite count as having used two GPUs without the seconds that it takes to import torch.
TWO_DEVICES = """\
import os

with open(os.environ["MIGRATE_DDP_VIRTUAL_GPU_USAGE"], "a") as usage:
    usage.write("0\\n1\\n")
"""


def cli(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def write(folder, files):
    for name, content in files.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
    return folder


def git(folder, *arguments, stdin=None):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
    done = subprocess.run(["git", *identity, *arguments], cwd=folder, input=stdin, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(errors="replace").strip()


def commit(folder, files):
    write(folder, files)
    if not (folder / ".git").exists():
        git(folder, "init", "--initial-branch=main")
    git(folder, "add", ".")
    git(folder, "commit", "--allow-empty", "-m", "Work")
    return folder


def with_branch(folder, base, changes):
    """A repository with a migration made by hand."""
    commit(folder, base)
    git(folder, "switch", "-c", "migrate-ddp")
    commit(folder, changes)
    git(folder, "switch", "main")
    return folder


def report_of(*arguments):
    result = cli(*arguments, "--format", "json")
    assert result.stdout, result.stderr
    return result.exit_code, json.loads(result.stdout)


def effects(report):
    return {test["name"].rpartition("::")[2]: test["effect"] for test in report["verification"]["tests"]}


def reasons(report):
    evidence = report["verification"]["evidence"]
    return " ".join(text for item in evidence for text in (item["summary"], *item["gaps"]))


def snapshot(folder):
    """Everything of the user's: the work tree, the index and HEAD."""
    files = [file for file in folder.rglob("*") if ".git" not in file.relative_to(folder).parts]
    files += [folder / ".git/index", folder / ".git/HEAD"]
    return {file: file.read_bytes() if file.is_file() else None for file in files}


def patch_of(project, files):
    """As a user makes one: edit, `git diff`, undo."""
    git(write(project, files), "add", "--all")
    file = project.parent / "my edits.patch"
    git(project, "diff", "--cached", "--binary", f"--output={file}")
    git(project, "reset", "--hard")
    return file

"""Tests that need ranks, and runs that go through a scheduler."""

import pytest

from migrate_ddp.verify.process import Script
from tests.app.helpers import TWO_DEVICES, effects, reasons, report_of, with_branch, write

NEEDS_RANKS = """
import os, pytest
from lib import NEW

def test_alone():
    assert "RANK" not in os.environ

@pytest.mark.skipif("RANK" not in os.environ, reason="run this with torchrun")
def test_skips_without_ranks():
    assert NEW or os.environ["RANK"] == "0"

def test_fails_without_ranks():
    assert os.environ["WORLD_SIZE"] == "2"
"""
# Like a scheduler, it makes the job wait, and starts it elsewhere with an environment of its own.
SCHEDULER = """
echo "$1" >> "$0.jobs"; shift
sleep $WAIT; cd /; exec env -i PATH="$PATH" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 JOB=7 "$@"
"""


def verify(project, suite, *options):
    base = {"lib.py": "NEW = False", "conftest.py": TWO_DEVICES, "test_it.py": suite}
    return report_of("verify", with_branch(project, base, {"lib.py": "NEW = True"}), *options)


def test_tests_that_need_ranks_get_them(project):
    status, report = verify(project, NEEDS_RANKS)
    assert (status, report["verdict"]) == (0, "passed")
    assert effects(report) == {
        "test_alone": "unchanged",
        "test_skips_without_ranks": "fixed",
        "test_fails_without_ranks": "unchanged",
    }


def test_every_run_goes_through_the_launcher(project, tmp_path, monkeypatch):
    monkeypatch.setenv("WAIT", "0")
    write(tmp_path, {"srun": SCHEDULER})
    suite = "import lib, os\ndef test_it(): assert lib.NEW and os.environ['JOB'] and '/.git/' in os.getcwd()"
    status, report = verify(project, suite, "--launcher", "sh srun --gpus=2")
    assert (status, effects(report)) == (0, {"test_it": "fixed"})
    assert (tmp_path / "srun.jobs").read_text().split() == ["--gpus=2"] * 3
    assert not list(project.glob(".git/migrate-ddp-*"))


def test_time_in_the_queue_does_not_count(tmp_path):
    write(tmp_path, {"srun": SCHEDULER})
    script = Script(tmp_path / "job.sh", "WAIT=3 sh srun --gpus=2")
    script.write(["exit 5"])
    assert script.run({"PATH": "/usr/bin:/bin"}, tmp_path / "log", timeout=2).status == 5


@pytest.mark.parametrize("launcher", ["echo Submitted batch job", "no-such-scheduler"])
def test_a_launcher_that_runs_nothing_is_named(project, launcher):
    status, report = verify(project, "def test_it(): pass", "--launcher", launcher)
    assert (status, report["verdict"]) == (2, "not verified")
    assert "The launcher did not run its command" in reasons(report)

"""Tests that need ranks, and launchers that run nothing."""

import pytest

from codemods.results import Rewrite
from migrate_ddp.project import analysis
from tests.app.helpers import TWO_DEVICES, effects, reasons, report_of, with_branch
from tests.verify.checking import assert_no_alarm
from tests.verify.migrations import Migration

NEEDS_RANKS = """
import atexit, glob, os, time, pytest
from lib import NEW

def exit_together():  # torchrun ends the other ranks as soon as one exits with a failure
    open(f"done-{os.environ['RANK']}", "w").close()
    while len(glob.glob("done-*")) < 2:
        time.sleep(0.05)

if "RANK" in os.environ:
    atexit.register(exit_together)

def test_alone():
    assert "RANK" not in os.environ

@pytest.mark.skipif("RANK" not in os.environ, reason="run this with torchrun")
def test_skips_without_ranks():
    assert NEW or os.environ["RANK"] == "0"

def test_fails_without_ranks():
    assert os.environ["WORLD_SIZE"] == "2"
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


def test_a_script_keeps_its_own_path_and_an_option_that_torchrun_would_take(project):
    Migration().commit_to(project)
    assert_no_alarm(*report_of("verify", project, "--run", "PYTHONPATH=. train.py --log x", "--steps", "1"))


@pytest.mark.parametrize(
    ("starts", "verdict"), [("tool.py", "passed"), ("-c 'import tool'", "partly verified")]
)
def test_importing_a_script_on_a_rank_is_not_starting_it(project, monkeypatch, starts, verdict):
    monkeypatch.setattr(analysis, "rewrite", lambda *_: Rewrite((), (), (), ("tool.py",)))
    with_branch(project, {"tool.py": ""}, {"tool.py": TWO_DEVICES})
    command = f"TORCHELASTIC_RUN_ID=job WORLD_SIZE=2 python {starts}"
    assert report_of("verify", project, "--test", command)[1]["verdict"] == verdict


@pytest.mark.parametrize("launcher", ["echo Submitted batch job", "no-such-scheduler"])
def test_a_launcher_that_runs_nothing_is_named(project, launcher):
    status, report = verify(project, "def test_it(): pass", "--launcher", launcher)
    assert (status, report["verdict"]) == (2, "not verified")
    assert "The launcher did not run its command" in reasons(report)

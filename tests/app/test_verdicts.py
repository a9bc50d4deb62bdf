"""What a suite's results before and after add up to."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from migrate_ddp.verify.testing import suite
from tests.app.helpers import TWO_DEVICES, cli, effects, reasons, report_of, with_branch

HEAD = "import json, os, pytest, random, time\nfrom lib import NEW\n"


def verify(project, suite, *options, **files):
    base = {"lib.py": "NEW = False", "conftest.py": TWO_DEVICES, "test_it.py": HEAD + suite}
    base |= {f"{name}.py": content for name, content in files.items()}
    return report_of("verify", with_branch(project, base, {"lib.py": "NEW = True"}), *options)


@pytest.fixture(autouse=True)
def one_retry(monkeypatch):
    monkeypatch.setattr(suite, "RETRIES", 1)


EVERY_EFFECT = """
def test_still_failing(): assert False, "the cause"
def test_fixed(): assert NEW
def test_broken(): assert not NEW
def test_unchanged(): pass
def test_same_numbers(): assert False, random.random()
@pytest.mark.skipif(NEW, reason="")
def test_now_skipped(): pass
@pytest.mark.xfail(strict=True)
def test_known_bug(): assert NEW
def test_flaky():
    assert not NEW or json.loads(os.environ["MIGRATE_DDP_TESTS"])["attempt"]
"""


@pytest.mark.parametrize("command", ["pytest -x", "pytest -p xdist.plugin -n 1"])
def test_each_test_gets_its_effect(project, command):
    status, report = verify(
        project,
        EVERY_EFFECT,
        f"--test={command}",
        test_a=f"{HEAD}assert NEW\ndef test_importable(): pass",
        test_b=f"{HEAD}assert not NEW\ndef test_unimportable(): pass",
    )
    assert (status, report["verdict"]) == (1, "failed")
    assert effects(report) == {
        "test_still_failing": "still failing",
        "test_fixed": "fixed",
        "test_broken": "broken",
        "test_unchanged": "unchanged",
        "test_same_numbers": "still failing",
        "test_now_skipped": "broken",
        "test_known_bug": "unchanged",
        "test_flaky": "flaky",
        "test_importable": "fixed",
        "test_unimportable": "broken",
    }
    logs = Path(report["folder"])
    before, after, retry = (
        re.search(r"AssertionError: 0\.\d+", (logs / f"tests-{run}.log").read_text())[0]
        for run in ("before", "after", "after-retry-1")
    )
    assert before == after != retry
    assert "AssertionError: the cause" in [test["error_after"] for test in report["verification"]["tests"]]


def test_a_pass_names_its_gpus(project):
    status, report = verify(
        project, "def test_it(): assert NEW", test_on_images="raise SystemExit('a script')"
    )
    assert (status, report["verdict"], report["verification"]["machine"]["kind"]) == (0, "passed", "virtual")


@pytest.mark.parametrize(
    ("suite", "files", "reason"),
    [
        ("", {}, "No tests were collected"),
        ("def test_it(): pytest.skip()", {}, "Every test was skipped"),
        ("pytest.importorskip('absent')", {}, "Every test was skipped"),
        ("def test_it(): pass", {"conftest": ""}, "No test used a second GPU"),
        ("", {"test_it": "def test_it(): pass"}, "No test ran any of the changed files"),
    ],
)
def test_a_run_that_proves_nothing_says_why(project, suite, files, reason):
    status, report = verify(project, suite, **files)
    assert (status, report["verdict"]) == (2, "not verified")
    assert reason in reasons(report)


def test_an_interpreter_without_torch_or_pytest_is_named(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    _, report = verify(project, "def test_it(): pass", "--python", "bare/bin/python")
    assert report["verdict"] == "not verified"
    assert "bare/bin/python lacks torch and pytest" in reasons(report)


def test_a_test_that_failed_before_is_a_note(project):
    status, report = verify(project, "def test_a(): pass\ndef test_b(): assert False")
    assert (status, report["verdict"]) == (0, "partly verified")
    assert report["notes"] == ["1 test failed in the original too: test_it.py::test_b."]


@pytest.mark.parametrize(("condition", "effect"), [("NEW", "fixed"), ("not NEW", "broken")])
def test_a_suite_that_cannot_start_on_one_side(project, condition, effect):
    _, report = verify(project, "def test_it(): pass", conftest=f"{HEAD}assert {condition}")
    assert set(effects(report).values()) == {effect}


def test_a_crash_breaks_its_test_and_leaves_the_rest_open(project):
    _, report = verify(project, "def test_a(): NEW and os._exit(9)\ndef test_b(): pass")
    assert effects(report) == {"test_a": "broken", "test_b": "not compared"}


def test_a_command_that_is_not_pytest_counts_as_one_test(project):
    status, report = verify(project, "", "--test", "python -c 'import conftest, lib; assert lib.NEW'")
    assert (status, effects(report)) == (0, {"the test command": "fixed"})


def test_running_out_of_time_on_both_sides_is_no_verdict(project):
    _, report = verify(project, "", "--test", "sleep 100", "--timeout", "1")
    assert report["verdict"] == "not verified"
    assert "stopped after 1 s" in reasons(report)


def test_names_and_errors_stay_text(project):
    suite = (
        "@pytest.mark.parametrize('_', ['`[red]'])\ndef test_it(_): raise ValueError('<b>*x*[/red]\\x1b[2J')"
    )
    verify(project, suite)
    assert (
        "ValueError: \\<b\\>\\*x\\*"
        in (project / ".git/migrate-ddp/migrate-ddp/verify/report.md").read_text()
    )
    assert "test_it.py::test_it[`[red]]  ValueError: <b>*x*[/red] [2J" in cli("verify", project).stdout

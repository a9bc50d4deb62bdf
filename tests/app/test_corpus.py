"""The main job on the corpus, with real torch on virtual GPUs."""

import json
import shutil

from tests.app.helpers import CORPUS, cli, commit, effects, git, report_of

BUGS = ["filter_bank", "layer_table", "meta_learner", "task_rotations", "weight_penalty"]


def test_the_five_bugs_fail_before_and_pass_after(project):
    # One repository for all five, so that torch is imported twice and not ten times.
    for bug in BUGS:
        shutil.copytree(CORPUS / bug, project, dirs_exist_ok=True)
    _, report = report_of("migrate", commit(project, {}))
    tests = {test["name"]: (test["before"], test["after"]) for test in report["verification"]["tests"]}
    on_two_gpus = {bug: tests.pop(f"tests/test_{bug}.py::test_on_two_gpus") for bug in BUGS}
    assert on_two_gpus == dict.fromkeys(BUGS, ("failed", "passed"))
    assert set(tests.values()) == {("passed", "passed")}


def test_the_demo(project):
    result = cli("demo", project)
    assert result.exit_code == 0, result.output
    for text in (
        "on 2 virtual GPUs",
        "Verification: passed",
        "torchrun --nproc-per-node 2 train.py",
        "model = ddp.parallelize(",
        "matches the original on one virtual GPU over 6 steps",
    ):
        assert text in result.stdout
    assert len(result.stdout.splitlines()) <= 25
    report = json.loads((project / ".git/migrate-ddp/migrate-ddp/migrate/report.json").read_text())
    assert "Smoother.filters[0] is on cuda:0" in report["verification"]["training"]["original_error"]
    assert [name for name, effect in effects(report).items() if effect == "fixed"] == [
        "test_smoother_on_two_gpus",
        "test_learner_on_two_gpus",
        "test_mean_error",
    ]
    assert "DistributedDataParallel" in git(project, "log", "--patch", "HEAD..migrate-ddp")

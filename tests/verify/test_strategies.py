"""`auto` shards a loop that allows it, unless the training comparison doubts the result."""

from pathlib import Path

import pytest

from tests.app.helpers import cli, git, reasons, report_of, write
from tests.verify.migrations import AUGMENTED, DROPOUT, SAMPLE, Migration

PLAIN_LOSS = ("loss = criterion(", "loss = torch.nn.functional.cross_entropy(")
LOGGED = ("optimizer.step()", 'optimizer.step()\n        print(f"loss {loss.item():.4f}")')
# Ignores the index in a way that the rules miss, so each rank would read the stream from its start.
STREAMING = (
    SAMPLE,
    f"index = vars(self)['at'] = (vars(self).get('at', -1) + 1) % len(self)\n        {SAMPLE}",
)


def migrated(project, edits, *options):
    git(Migration(edits).commit_to(project), "branch", "-D", "migrate-ddp")
    status, report = report_of("migrate", project, *options)
    return status, report, "ddp.shards" in git(project, "show", "migrate-ddp:train.py")


def test_a_confirmed_loop_is_sharded_and_timed(project):
    edits = PLAIN_LOSS, LOGGED, AUGMENTED, DROPOUT
    status, report, is_sharded = migrated(project, edits, "--run", "train.py")
    assert (status, report["verdict"]) == (0, "passed"), reasons(report)
    assert (report["strategy"]["name"], is_sharded) == ("sharded", True), report["strategy"]
    training = report["verification"]["training"]
    assert training["seconds_before"] > 0 < training["seconds_after"]
    for name in ("report.md", "report.html"):
        page = Path(report["folder"], name).read_text()
        assert "Strategy: sharded" in page
        assert "ms after. The GPUs were virtual" in page


def test_a_loop_that_trains_otherwise_once_sharded_stays_exact(project):
    status, report, is_sharded = migrated(project, (PLAIN_LOSS, STREAMING), "--run", "train.py")
    assert (status, report["verdict"], is_sharded) == (0, "passed", False), reasons(report)
    assert "not confirmed. The branch departs at step 1" in report["strategy"]["reasons"][0]


@pytest.mark.parametrize(("strategy", "name"), [("auto", "sharded"), ("exact", "exact")])
def test_sharding_needs_no_comparison(project, strategy, name):
    _, report, is_sharded = migrated(project, (PLAIN_LOSS,), "--strategy", strategy, "--no-verify")
    assert (report["strategy"]["name"], is_sharded, report["remaining"]) == (name, name == "sharded", [])


def test_the_reason_of_the_analysis_is_reported_and_is_nothing_to_do(project):
    counting = SAMPLE, f"self.loads += 1\n        {SAMPLE}"
    status, report, _ = migrated(project, (counting,), "--run", "train.py", "--no-verify")
    assert (status, report["withheld"]) == (0, [])
    assert "changes `self.loads`" in report["strategy"]["reasons"][0]


def test_sharding_can_be_asked_for(project):
    _, report, is_sharded = migrated(project, (PLAIN_LOSS,), "--strategy", "sharded", "--no-verify")
    assert (report["strategy"]["name"], is_sharded) == ("sharded", True)


def test_an_unknown_strategy_is_refused(project):
    result = cli("check", write(project, {"pyproject.toml": '[tool.migrate-ddp]\nstrategy = "fast"'}))
    assert (result.exit_code, "auto, exact, sharded" in result.stderr) == (2, True)

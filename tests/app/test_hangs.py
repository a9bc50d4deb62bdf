import json
import os
import sys

import psutil
import pytest

from migrate_ddp.verify import process
from migrate_ddp.verify.testing.outcomes import Outcomes, compare


def outcomes(tmp_path, events, status, seconds):
    file = tmp_path / "events"
    file.write_text("".join(json.dumps([event, name, ""]) + "\n" for event, name in events))
    return Outcomes.read(file, process.Exit(status, seconds, ""))


@pytest.mark.parametrize(
    ("events", "seconds_before", "expected"),
    [
        ([("started", "a")], 10, {"a": "broken", "b": "not compared"}),
        ([("started", "a")], 90, {"a": "not compared", "b": "not compared"}),
        ([], 10, {"a": "not compared", "b": "not compared", "the test command": "broken"}),
    ],
)
def test_a_hang_is_told_from_a_slow_suite(tmp_path, events, seconds_before, expected):
    before = outcomes(tmp_path, [("passed", "a"), ("passed", "b")], 0, seconds_before)
    tests = compare(before, outcomes(tmp_path, events, None, 100), timeout=100)
    assert {test.name: test.effect for test in tests} == expected


@pytest.mark.parametrize(
    ("other_rank", "status"),
    [
        ([("started", "f::a"), ("skipped", "f::a"), ("ended", "f::a")], "passed"),
        ([("collection failed", "f")], "failed"),
        ([], "not run"),
    ],
)
def test_a_pass_on_one_rank_is_not_enough(tmp_path, other_rank, status):
    first_rank = [("ranks", "2"), ("started", "f::a"), ("passed", "f::a"), ("ended", "f::a")]
    assert outcomes(tmp_path, first_rank + other_rank, 1, 1).of("f::a").status == status


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to the supervisor")
@pytest.mark.parametrize(("ending", "status"), [("sleep 100", None), ("exit 3", 3)])
def test_no_process_outlives_a_run(tmp_path, ending, status):
    command = f"(trap '' TERM; setsid sleep 100 & echo $!); {ending}"
    result = process.run(command, tmp_path, os.environ, tmp_path / "log", timeout=100 if status else 3)
    assert result.status == status
    assert not psutil.pid_exists(int(result.last_line))

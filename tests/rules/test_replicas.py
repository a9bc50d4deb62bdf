"""Runs every case of the samples on two virtual GPUs, before and after the fixes."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from migrate_ddp.injected.virtual_gpu import environment
from tests.helpers import findings, rewritten, write

HERE = Path(__file__).parent
BROKEN = ("tensors", "aliases", "devices", "reports", "styles")


def source(sample):
    return (HERE / "samples" / f"{sample}.py").read_bytes()


def cases(*samples):
    names = ((sample, re.findall(r"class (Case\w+)", source(sample).decode())) for sample in samples)
    return [(sample, name) for sample, found in names for name in found]


@cache
def outcomes(sample):
    with TemporaryDirectory() as folder:
        after = write(Path(folder), rewritten(source(sample), "replication")) / "model.py"
        command = [sys.executable, HERE / "on_two_gpus.py", HERE / "samples" / f"{sample}.py", after]
        result = subprocess.run(command, env=environment(2, os.environ), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(("sample", "case"), cases(*BROKEN))
def test_fails_before_and_works_after(sample, case):
    outcome = outcomes(sample)[case]
    assert outcome["before"]
    assert outcome["after"] == outcome["one device"] == ""


@pytest.mark.parametrize("sample", BROKEN)
def test_nothing_is_left(sample):
    assert not findings(rewritten(source(sample), "replication"), "replication")


def test_look_alikes_work_and_are_not_reported():
    assert not findings(source("healthy"))
    assert not [case for case, outcome in outcomes("healthy").items() if outcome["before"]]

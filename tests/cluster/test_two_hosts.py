"""Ranks on two hosts, which are network namespaces with a link between them."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.slurm import output

_TRIAL = "PATH=$PATH:/usr/sbin unshare --map-root-user --net ip link add type veth"


def test_two_hosts_train_as_one_does_and_send_little_but_gradients():
    trial = subprocess.run(_TRIAL, shell=True, capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"network namespaces cannot be linked here: {trial.stderr}")
    table = output(
        sys.executable, "-m", "benchmarks.two_hosts", "classifier", "2", cwd=Path(__file__).parents[2]
    )
    gradients, by_hand, default, exact, difference = map(float, table.splitlines()[-1].split("|")[2:-1])
    assert difference == 0
    assert by_hand == pytest.approx(2 * gradients, rel=0.05)
    assert by_hand <= min(default, exact) and max(default, exact) < 1.15 * by_hand

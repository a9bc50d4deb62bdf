import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.app.conftest import plain_environment, project  # noqa: F401
from tests.app.lab import program
from tests.cluster.slurm import PROGRAMS, cluster


@pytest.fixture(autouse=True)
def on_loopback(plain_environment, tmp_path, monkeypatch):  # noqa: F811
    """Ranks meet on 127.0.0.1, and Slurm's commands know of no job or cluster that the tests run in."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SRUN_", "SALLOC_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    program(tmp_path, monkeypatch, "hostname", "#!/bin/sh\necho 127.0.0.1\n")


@pytest.fixture(scope="module")
def _cluster():
    if missing := [name for name, path in PROGRAMS.items() if not path]:
        pytest.skip(f"no {missing[0]}: install munge, slurm-client, slurmctld and slurmd")
    with (
        tempfile.TemporaryDirectory() as folder,
        cluster(Path(folder)) as variables,
    ):  # sockets need short paths
        yield variables


@pytest.fixture
def slurm(_cluster, on_loopback, monkeypatch):
    for name, value in _cluster.items():
        monkeypatch.setenv(name, value)

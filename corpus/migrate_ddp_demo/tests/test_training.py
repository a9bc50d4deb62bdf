import socket
import subprocess
import sys
from pathlib import Path

import pytest

TRAIN = Path(__file__).parents[1] / "train.py"


def errors(folder, *launcher):
    run = subprocess.run([sys.executable, *launcher, TRAIN], cwd=folder, capture_output=True, text=True)
    if run.returncode:
        print(run.stderr)
        pytest.fail(run.stderr.strip().splitlines()[-1])
    return [float(line.split()[-1]) for line in run.stdout.splitlines() if line.startswith("epoch")]


def test_torchrun_trains_like_data_parallel(tmp_path):
    expected = errors(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        rendezvous = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    actual = errors(tmp_path, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous)
    assert len(expected) == 3
    assert actual == pytest.approx(expected, rel=1e-4)

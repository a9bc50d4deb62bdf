"""Runs a script alone or under torchrun, on virtual GPUs or on the CPU."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from migrate_ddp.injected.virtual_gpu import environment

PROGRAMS = Path(__file__).parent / "programs"
PYTHON = os.environ.get("SUPPORT_TEST_PYTHON", sys.executable)  # one with another release of torch


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks):
    return [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]


def start(arguments, folder, gpus=0, **variables):
    env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    env.pop("PYTHONHASHSEED", None)
    env.update(variables)
    env = environment(gpus, env) if gpus else {**env, "CUDA_VISIBLE_DEVICES": ""}
    if "CUDA_VISIBLE_DEVICES" in variables:
        env["CUDA_VISIBLE_DEVICES"] = variables["CUDA_VISIBLE_DEVICES"]
    pipe = subprocess.PIPE
    command = [PYTHON, *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, env=env, text=True, stdin=pipe, stdout=pipe, stderr=pipe)


def finish(process, typed="", check=True):
    try:
        out, err = process.communicate(typed, timeout=240)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGTERM)  # torchrun passes it on to its ranks
        raise AssertionError(f"hung: {process.communicate()[1]}") from None
    assert not check or process.returncode == 0, err
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(arguments, folder, gpus=0, typed="", check=True, **variables):
    return finish(start(arguments, folder, gpus, **variables), typed, check)

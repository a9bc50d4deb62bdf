"""Virtual GPUs last for a process's life, so the cases in `cases/` and `programs/` run in their own."""

import socket
from pathlib import Path

import pytest

from migrate_ddp.injected.virtual_gpu import USAGE_VARIABLE

CASES = Path(__file__).parent / "cases"
PROGRAMS = Path(__file__).parent / "programs"
# Without autoloading, the plugin is loaded once whether or not its entry point is installed.
PYTEST = ("-m", "pytest", "-p", "migrate_ddp.injected.virtual_gpu.pytest_plugin", "-p", "no:cacheprovider")


@pytest.fixture
def run_pytest(run_python):
    def run(*arguments, **options):
        return run_python(*PYTEST, *arguments, gpus=None, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, **options)

    return run


@pytest.mark.parametrize("names", ["faults training randomness api compiling", "operators"])
def test_cases(run_pytest, names):
    files = [CASES / f"{name}.py" for name in names.split()]
    output = run_pytest("--virtual-gpus", 2, "--noconftest", "--tb=short", *files).stdout
    assert "virtual GPUs: 2" in output
    assert "skipped" not in output


def test_plugin_serves_conftest_and_xdist_workers(run_pytest, tmp_path):
    (tmp_path / "conftest.py").write_text("import torch\nassert torch.cuda.device_count() == 3\n")
    (tmp_path / "test_it.py").write_text("import torch\ndef test(): assert torch.ones(1).cuda(2).is_cuda\n")
    result = run_pytest("--virtual-gpus=3", "-p", "xdist.plugin", "-n", 1, CUDA_VISIBLE_DEVICES=0)
    assert "1 passed" in result.stdout


def test_plugin_does_nothing_unless_asked(run_pytest, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import os\ndef test(): assert 'VIRTUAL_GPU' not in str([*os.environ])\n"
    )
    assert "virtual GPUs" not in run_pytest().stdout


def test_plugin_refuses_zero_gpus(run_pytest):
    result = run_pytest("--virtual-gpus", 0, expected_code=pytest.ExitCode.USAGE_ERROR)
    assert "between 1 and 64" in result.stderr


def test_nccl_under_torchrun(run_python):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ("-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}")
    output = run_python(*torchrun, "--nproc-per-node=gpu", PROGRAMS / "ranks.py").stdout
    assert "rank 0 finished" in output
    assert "rank 1 finished" in output


def test_visible_devices_children_and_usage(run_python, tmp_path):
    usage = tmp_path / "usage"
    run_python(PROGRAMS / "processes.py", gpus=4, CUDA_VISIBLE_DEVICES=0, **{USAGE_VARIABLE: usage})
    # The parent used the machine's GPU 3, and its first child GPUs 3 and 1. The other only counted.
    assert usage.read_text().split() == ["3", "3", "1"]


def test_torch_imported_in_another_thread(run_python):
    lines = run_python(PROGRAMS / "late_import.py").stdout.splitlines()
    assert [line.partition(", but")[0] for line in lines] == [
        f"{name} thread: Expected all tensors to be on the same device" for name in ("older", "main")
    ]

"""What virtual GPUs do to an interpreter before, or without, a working torch."""

import os
import shutil
from pathlib import Path

import pytest

from migrate_ddp.injected import virtual_gpu
from migrate_ddp.injected.virtual_gpu import STARTUP_FOLDER, environment


def test_environment_keeps_the_users_path_and_drops_their_real_gpus():
    base = {"PYTHONPATH": "src", "CUDA_VISIBLE_DEVICES": "0", "HOME": "home"}
    variables = environment(2, base)
    assert variables["PYTHONPATH"].split(os.pathsep) == [STARTUP_FOLDER, "src"]
    assert variables["HOME"] == "home"
    assert "CUDA_VISIBLE_DEVICES" not in variables
    assert base["PYTHONPATH"] == "src"


def test_inner_environment_replaces_the_outer():
    assert environment(3, environment(2, {})) == environment(3, {})
    assert environment(3, {})["PYTHONPATH"] == STARTUP_FOLDER


@pytest.mark.parametrize("gpus", [0, -1, 65])
def test_impossible_number_of_gpus(gpus):
    with pytest.raises(ValueError, match="between 1 and 64"):
        environment(gpus, {})


@pytest.mark.parametrize("size", ["yes", "-1e-3", "1", "nan"])
def test_impossible_rounding(size):
    with pytest.raises(ValueError, match="ROUNDING must be a number from 0 to below 1"):
        environment(2, {virtual_gpu.ROUNDING_VARIABLE: size})


def test_nothing_imports_torch_early(run_python):
    program = "import sys, migrate_ddp.injected.virtual_gpu.pytest_plugin; print('torch' in sys.modules)"
    assert run_python("-c", program).stdout == "False\n"


def test_only_sitecustomize_is_put_on_the_path():
    assert [path.name for path in Path(STARTUP_FOLDER).rglob("*.py")] == ["sitecustomize.py"]


def test_existing_sitecustomize_still_runs(run_python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('ran')\nowner = 'user'\n")
    result = run_python("-c", "import sitecustomize; print(sitecustomize.owner)", PYTHONPATH=tmp_path)
    assert result.stdout.split() == ["ran", "user"]


def test_works_from_a_folder_with_spaces_and_without_migrate_ddp(run_python, tmp_path):
    copy = shutil.copytree(Path(virtual_gpu.__file__).parent, tmp_path / "my tools" / "virtual_gpu")
    (tmp_path / "migrate_ddp.py").write_text("raise ImportError('not installed here')")
    variables = {**environment(3, {}), "PYTHONPATH": os.pathsep.join([str(copy / "startup"), str(tmp_path)])}
    result = run_python("-c", "import torch; print(torch.ones(1).cuda(2).device)", gpus=None, **variables)
    assert result.stdout == "cuda:2\n"


@pytest.mark.parametrize(("version", "reason"), [("2.3.1", "need torch 2.4 or later"), ("9.0.0", "'torch'")])
def test_refusal_cannot_be_swallowed(run_python, tmp_path, version, reason):
    (tmp_path / "torch.py").write_text(f"__version__ = {version!r}\n")
    result = run_python("-c", "try: import torch\nexcept Exception: print('skipped')", expected_code=2)
    assert result.stdout == "skipped\n"
    assert f"virtual GPUs do not work with torch {version}" in result.stderr
    assert reason in result.stderr


def test_refuses_a_torch_that_ignores_the_checks(run_python):
    program = (
        "import torch\n"
        "from migrate_ddp.injected.virtual_gpu import activation\n"
        "torch._C._push_on_torch_dispatch_stack = lambda mode: None\n"
        "activation.activate()\n"
    )
    result = run_python("-c", program, gpus=None, expected_code=2, **{virtual_gpu.COUNT_VARIABLE: 2})
    assert "virtual GPUs do not work with torch" in result.stderr

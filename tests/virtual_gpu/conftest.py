import os
import subprocess
import sys

import pytest

from migrate_ddp.injected.virtual_gpu import environment


@pytest.fixture
def run_python(tmp_path):
    """Run Python in an empty folder, on virtual GPUs unless `gpus` is None."""

    def run(*arguments, gpus=2, expected_code=0, **variables):
        base = {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            **{name: str(value) for name, value in variables.items()},
        }
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=base if gpus is None else environment(gpus, base),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == expected_code, result.stdout + result.stderr
        return result

    return run

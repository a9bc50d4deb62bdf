"""Programs that use other packages' launchers, run managers and wrappers do as the originals did."""

import json
import os
from importlib.util import find_spec

import pytest
import torch

from tests.ddp.outputs import HERE, PATH, results
from tests.helpers import findings, rewritten, write
from tests.support.launching import run

# The program, its arguments, and the ranks on which the original runs.
CASES = {
    "launcher": ("launcher", ["--launcher", "none"], 0),
    "own path": ("launcher", ["--launcher=pytorch"], 2),
    "hydra": ("hydra_job", ["lr=0.2"], 0),
    "hydra sweep": ("hydra_job", ["--multirun", "lr=0.1,0.2"], 0),
    "hydra without a job": ("hydra_job", ["--cfg", "job"], 0),
    "sacred": ("sacred_run", ["-F", "out/more", "--capture", "sys"], 0),
    "graphs": ("graphs", [], 0),
    "stream": ("stream", [], 0),
}
PACKAGES = {"hydra_job": "hydra", "sacred_run": "sacred"}
ALSO_ALONE = ("hydra",)
# These hold paths, times or the source code.
VARYING = ("hydra.yaml", "multirun.yaml", "run.json", "metrics.json", "cout.txt")


def jobs(case, root):
    name, arguments, ranks = CASES[case]
    program = HERE / "framework_programs" / name
    paths = (path for path in program.rglob("*") if path.suffix in (".py", ".yaml"))
    before = {path.relative_to(program).as_posix(): path.read_bytes() for path in paths}
    after = rewritten({path: it for path, it in before.items() if path.endswith(".py")}, "ddp")
    assert not findings(after, "ddp")
    runs = {"original": (before, ranks), "ranks": (before | after, 2)}
    runs |= {"alone": (before | after, 0)} if case in ALSO_ALONE else {}
    for kind, (files, count) in runs.items():
        folder = str(write(root / case / kind, files))
        yield {"folder": folder, "ranks": count, "command": ["train.py", *arguments], "variables": {}}


def can_run(case):
    return find_spec(PACKAGES.get(CASES[case][0], "torch")) is not None


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("frameworks")
    plan = [job for case in filter(can_run, CASES) for job in jobs(case, root)]
    (root / "plan.json").write_text(json.dumps(plan))
    path = os.pathsep.join([PATH, os.environ.get("PYTHONPATH", "")])
    run([HERE / "forking.py", "plan.json"], root, gpus=2, PYTHONPATH=path, PYTHONHASHSEED="0")
    return root


@pytest.mark.parametrize(
    ("case", "kind"), [(it, "ranks") for it in CASES] + [(it, "alone") for it in ALSO_ALONE]
)
def test_matches_the_original(root, case, kind):
    if not can_run(case):
        pytest.skip("needs a package from the dev extra")
    expected, actual = (
        {name: it for name, it in results(root / case / side).items() if "_sources" not in name}
        for side in ("original", kind)
    )
    assert sorted(actual) == sorted(expected)
    assert expected["stdout"]
    for name, value in expected.items():
        if name.endswith(".pt"):
            torch.testing.assert_close(actual[name], value, rtol=1e-9, atol=1e-11)
        elif not name.endswith(VARYING):
            assert actual[name] == value, name

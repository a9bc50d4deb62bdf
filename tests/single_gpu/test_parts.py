"""A distributed model trains as it does alone, on virtual GPUs and on the CPU, or the job stops."""

import json
from pathlib import Path

import pytest

from tests.single_gpu.cases import CASES, ON_GPUS
from tests.support.launching import run

HERE = Path(__file__).parent
OTHERS = ["closure", "stays_itself", "named_whole", "ranks_draw_apart", "says_when_nothing_is_gained"]
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}
JOBS = {
    "gpus": (2, ["--some"], {}),
    "cpu": (3, [], ON_THE_CPU),
    "mixes_late": (2, ["mixes_late"], ON_THE_CPU),
    "assigns_late": (2, ["assigns_late"], ON_THE_CPU),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, plan = tmp_path_factory.mktemp("parts"), []
    for name, (ranks, arguments, variables) in JOBS.items():
        (root / name).mkdir()
        command = [str(HERE / "cases.py"), *arguments]
        plan.append({"folder": str(root / name), "ranks": ranks, "command": command, "variables": variables})
    (root / "plan.json").write_text(json.dumps(plan))
    run([HERE.parent / "ddp" / "forking.py", "plan.json"], root, gpus=2, PYTHONPATH=str(HERE.parents[1]))
    return root


@pytest.mark.parametrize(
    ("job", "name"), [*(("cpu", it) for it in (*CASES, *OTHERS)), *(("gpus", it) for it in ON_GPUS)]
)
def test_matches_one_device(root, job, name):
    for rank in range(JOBS[job][0]):
        errors = json.loads((root / job / f"errors{rank}.json").read_text())
        assert errors.get(name) == "", errors.get(name) or (root / job / f"stderr{rank}").read_text()


@pytest.mark.parametrize(
    ("job", "reason"), [("mixes_late", "mixes samples"), ("assigns_late", "keeps state")]
)
def test_stops_if_a_split_module_changes_its_ways(root, job, reason):
    assert all(json.loads((root / job / "codes.json").read_text()))
    said = (root / job / "stderr0").read_text()
    assert f"Net was split between the ranks, but now it {reason}" in said and "whole=['Net']" in said

"""On every rank the shared loader yields what torch's yields, and only rank 0 does the loading."""

import json
import pickle
from pathlib import Path

import pytest
import torch

from codemods.support.loading import DataLoader
from tests.support.launching import PROGRAMS, run
from tests.support.programs.loading_cases import CASES

RANKS = 3
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loading")
    command = [str(PROGRAMS / "loading_cases.py")]
    plan = [{"folder": str(folder), "ranks": RANKS, "command": command, "variables": {}}]
    (folder / "plan.json").write_text(json.dumps(plan))
    run([ROOT / "tests/ddp/forking.py", "plan.json"], folder, gpus=RANKS, PYTHONPATH=str(ROOT))
    errors = "".join(path.read_text() for path in sorted(folder.glob("stderr*")))
    assert not any(json.loads((folder / "codes.json").read_text())), errors
    return [json.loads((folder / f"report{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("name", CASES)
def test_yields_what_torch_yields(reports, name):
    for rank, report in enumerate(reports):
        expected, actual = report[name]
        assert actual["seen"] == expected["seen"]
        assert (actual["loads"] == 0) == (rank > 0 and CASES[name][1])


def test_each_sample_is_loaded_once(reports):
    assert sum(report["epochs_through_a_model"][1]["loads"] for report in reports) == 2 * 14


def test_without_torchrun_it_iterates_and_pickles_as_torchs_loader():
    loader = DataLoader(range(4), 2, num_workers=1)
    assert type(iter(loader)).__module__ == "torch.utils.data.dataloader"
    copy = pickle.loads(pickle.dumps(loader))
    assert type(copy) is torch.utils.data.DataLoader
    assert [batch.tolist() for batch in copy] == [[0, 1], [2, 3]]

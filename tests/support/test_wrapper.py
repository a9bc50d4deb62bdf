"""Under torchrun the wrapper computes, on every rank, what the real nn.DataParallel computes."""

import pytest
import torch
from torch.utils._pytree import tree_flatten

from tests.support.launching import PROGRAMS, finish, free_port, run, start, torchrun
from tests.support.programs import sharded_cases, training_cases

SCRIPT = PROGRAMS / "training_cases.py"


def two_nodes(folder):
    options = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", *options]
    nodes = [
        start(
            [*launcher, f"--node-rank={node}", SCRIPT, "torchrun"], folder, 2, CUDA_VISIBLE_DEVICES=str(node)
        )
        for node in range(2)
    ]
    for node in nodes:
        finish(node)


@pytest.fixture(scope="module", params=[2, 3], ids=["two nodes", "three ranks"])
def results(request, tmp_path_factory):
    ranks, folder = request.param, tmp_path_factory.mktemp("wrapper")
    reference = start([SCRIPT, "reference"], folder, ranks)
    if ranks == 2:
        two_nodes(folder)
    else:
        run([*torchrun(ranks), SCRIPT, "torchrun"], folder, ranks)
    finish(reference)
    names = ["reference0", *(f"torchrun{rank}" for rank in range(ranks))]
    return [torch.load(folder / f"{name}.pt", "cpu") for name in names]


@pytest.mark.parametrize("name", [*training_cases.CASES, *sharded_cases.CASES])
def test_matches_data_parallel(results, name):
    expected, *ranks = (result[name] for result in results)
    for actual in (expected, *ranks):
        assert not isinstance(actual, str), actual
    wanted, structure = tree_flatten(expected)
    for actual in ranks:
        found, found_structure = tree_flatten(actual)
        assert found_structure == structure
        for a, b in zip(found, wanted, strict=True):
            if isinstance(b, torch.Tensor):
                exact = {"rtol": 1e-9, "atol": 1e-11} if b.dtype == torch.float64 else {}
                exact = {"rtol": 1e-2, "atol": 1e-4} if b.dtype == torch.half else exact
                torch.testing.assert_close(a, b, **exact)
            else:
                assert a == b

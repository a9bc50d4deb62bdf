"""How a converted script behaves towards whatever started it."""

import os
import subprocess

import psutil
import pytest
import torch

from codemods.support import launcher
from migrate_ddp.injected.virtual_gpu import environment
from tests.app.lab import is_over
from tests.helpers import rewritten, write

TRAIN = """
    import argparse, time, torch

    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x), torch.tensor([len(x)], device=x.device)

    parser = argparse.ArgumentParser()
    parser.add_argument("--multi_gpu", action="store_true")
    parser.add_argument("--log")
    args = parser.parse_args()
    model = Net(2, 1).cuda()
    if args.multi_gpu:
        model = torch.nn.DataParallel(model)
    scores, sizes = model(torch.ones(7, 2).cuda())
    scores.sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    print(args.log, sizes.tolist(), list(model.state_dict()), flush=True)
    time.sleep(600)
    """
FOR_ONE_GPU = b"export CUDA_VISIBLE_DEVICES=0\nexec python -u train.py --log 'a b'\n"


def test_an_unedited_launch_script_splits_the_batch_and_its_ranks_end_with_torchrun(project):
    write(project, rewritten({"train.py": TRAIN, "run.sh": FOR_ONE_GPU}))
    assert (project / "run.sh").read_bytes() == FOR_ONE_GPU
    variables = environment(3, {**os.environ, "DDP_VISIBLE_DEVICES": "1,2"})
    with (project / "errors").open("w") as errors:
        job = psutil.Popen(
            ["sh", "run.sh"], cwd=project, env=variables, stdout=subprocess.PIPE, stderr=errors
        )
    with job:
        printed, ranks = job.stdout.readline().decode(), job.children()
        devices = [rank.environ()["CUDA_VISIBLE_DEVICES"] for rank in ranks]
        job.kill()
    try:
        assert printed == "a b [4, 3] ['weight', 'bias']\n", (project / "errors").read_text()
        assert "no model is wrapped" not in (project / "errors").read_text()
        assert devices == ["1,2", "1,2"]
        assert all(is_over(rank.pid) for rank in ranks)
    finally:
        for rank in filter(psutil.Process.is_running, ranks):
            rank.kill()


def test_ranks_that_split_nothing_say_so(monkeypatch, capsys):
    monkeypatch.setattr("gc.get_objects", lambda: [torch.nn.Linear(1, 1)])
    launcher._warn_unless_wrapped.__wrapped__()
    assert "each GPU runs the whole batch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "stops"),
    [
        ("SLURM_NTASKS=4", False),  # in the job script itself
        ("SLURM_STEP_NUM_TASKS=1", False),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0", True),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_PTY_PORT=1", False),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=1 SLURM_PTY_PORT=1", True),
        ("SLURM_STEP_NUM_TASKS=2 TORCHELASTIC_RUN_ID=standalone GROUP_WORLD_SIZE=1", True),
        ("SLURM_STEP_NUM_TASKS=2 DDP_SUPPORT_JOINED=1 DDP_VISIBLE_DEVICES=0,1", False),  # a rank's child
    ],
)
def test_only_copies_of_one_command_are_stopped(variables, stops, monkeypatch):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    if stops:
        with pytest.raises(SystemExit, match="separate copies"):
            launcher._becomes_a_rank()
    else:
        assert not launcher._becomes_a_rank()

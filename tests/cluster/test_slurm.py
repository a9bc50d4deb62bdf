"""Job scripts and `--launcher` on a real Slurm."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from migrate_ddp.injected.virtual_gpu import environment
from migrate_ddp.verify.process import Script
from tests.app.helpers import BROKEN, TWO_DEVICES, commit, effects, reasons, report_of, with_branch
from tests.cluster.slurm import output, wait_until
from tests.helpers import rewritten, write
from tests.support.launching import run

pytestmark = pytest.mark.usefixtures("slurm")

TRAIN = (Path(__file__).parent / "programs/train.py").read_bytes()
JOB = """
    #!/bin/bash
    #SBATCH --nodes=2
    #SBATCH --gpus-per-node=1
    #SBATCH --cpus-per-task=2
    #SBATCH --signal=USR1@120
    #SBATCH --output=log
    #SBATCH --open-mode=append
    python train.py --wait
    """


@pytest.fixture
def migrated(project):
    return write(project, rewritten({"train.py": TRAIN, "job.sh": JOB}))


def test_a_job_on_two_nodes_is_preempted_and_resumes_to_the_originals_result(migrated, tmp_path):
    log = migrated / "log"
    log.touch()

    def submit():
        return output("sbatch", "--parsable", "job.sh", cwd=migrated, env=environment(4, os.environ))

    def is_over():
        return not output("squeue", "--noheader")

    job = submit()
    wait_until(lambda: "Waiting" in log.read_text() or is_over(), log.read_text)
    assert not is_over(), log.read_text()
    output("scancel", "--signal=USR1", job)
    wait_until(is_over, log.read_text)
    assert (migrated / "last.pt").exists() and not (migrated / "final.pt").exists(), log.read_text()
    assert "User defined signal" not in log.read_text()  # which is how srun reports a killed torchrun
    job = submit()
    wait_until(is_over, log.read_text)
    assert "JobState=COMPLETED" in output("scontrol", "show", "job", job), log.read_text()
    said = [line for line in log.read_text().splitlines() if line.startswith(("From", "Saved"))]
    assert said == ["From step 0 on 2 GPUs", "Saved step 3", "From step 4 on 2 GPUs"]

    run(["train.py"], original := write(tmp_path / "original", {"train.py": TRAIN}), gpus=2)
    torch.testing.assert_close(torch.load(migrated / "final.pt"), torch.load(original / "final.pt"))


def test_plain_tasks_stop_with_the_right_command(migrated):
    command = ["srun", "--ntasks=2", "python", "train.py", "--lr", "1"]
    done = subprocess.run(command, cwd=migrated, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (1, "")
    assert (
        "srun torchrun --nnodes=$SLURM_JOB_NUM_NODES" in done.stderr and " train.py --lr 1\n" in done.stderr
    )


def verify(project, suite, launcher):
    base = {"lib.py": "NEW = False", "conftest.py": TWO_DEVICES, "test_it.py": suite}
    return report_of("verify", with_branch(project, base, {"lib.py": "NEW = True"}), "--launcher", launcher)


def test_verify_makes_each_run_a_job_on_one_node(project):
    suite = """
        import lib, os
        def test_it():
            assert lib.NEW and os.environ["SLURM_JOB_NUM_NODES"] == "1" and "/.git/" in os.getcwd()
        """
    status, report = verify(project, suite, "srun --gpus 2 --nodes 1-2 --spread-job --job-name verify")
    assert (status, effects(report)) == (0, {"test_it": "fixed"})
    jobs = output("squeue", "--noheader", "--states=all", "--name=verify", "--format=%D").split()
    assert jobs == ["1"] * 5
    assert not list(project.glob(".git/migrate-ddp-*"))


def test_a_launcher_that_starts_several_tasks_is_refused(project):
    status, report = verify(project, "def test_it(): pass", "srun --ntasks 2")
    assert (status, report["verdict"]) == (2, "not verified")
    assert "--nodes 1 --ntasks 1" in reasons(report)


def test_batch_verifies_on_the_cluster():
    commit(Path("lab/a").absolute(), {"loss.py": BROKEN})
    _, summary = report_of("batch", "lab", "--launcher", "srun --gpus 2", "--test", 'test -n "$SLURM_JOB_ID"')
    report = json.loads(Path(summary["repositories"][0]["folder"], "report.json").read_text())
    assert [test["after"] for test in report["verification"]["tests"]] == ["passed"]


def test_time_in_the_queue_does_not_count(tmp_path):
    script = Script(tmp_path / "job.sh", "srun --begin=now+4")
    script.write(["exit 5"])
    assert script.run(os.environ, tmp_path / "log", timeout=2).status == 5


def test_a_run_that_is_out_of_time_leaves_no_job(tmp_path):
    script = Script(tmp_path / "job.sh", "srun")
    script.write(["sleep 600"])
    assert script.run(os.environ, tmp_path / "log", timeout=1).status is None
    wait_until(lambda: not output("squeue", "--noheader"), seconds=30)

"""A representative part of every_migration.py, and what surrounds a comparison."""

from dataclasses import replace

import pytest

from migrate_ddp.verify.training import comparison
from migrate_ddp.verify.training.traces import Trace
from tests.app.helpers import cli, commit, git, patch_of, reasons, report_of, snapshot, with_branch, write
from tests.verify.checking import assert_caught, assert_no_alarm, verified
from tests.verify.migrations import ADAM, DROPOUT, LETTERS, RIGHT, SET_ORDER, UNSEEDED, WRONG, Migration

USES_FILES = """\
assert open("config.txt").read() == open("../neighbour/labels").read() == "mine"
os.makedirs("weights", exist_ok=True)
torch.save(0, "weights/big.pt")
__import__("tempfile").NamedTemporaryFile().close()
"""


def test_a_run_sees_the_users_files_and_leaves_them_whole(project, tmp_path):
    uses_files = ("train_set, val_set =", USES_FILES + "train_set, val_set =")
    Migration((*UNSEEDED, DROPOUT, ADAM, SET_ORDER, LETTERS, uses_files), by_tool=True).commit_to(project)
    write(project, {"checkpoints/last.pt": "mine", "log.txt": "mine\n", "config.txt": "mine"})
    write(
        project,
        {"weights/big.pt": bytes(2_000_000), "pyproject.toml": "[tool.migrate-ddp]\ncopy-limit-mb = 1"},
    )
    write(tmp_path, {"neighbour/labels": "mine"})
    before = snapshot(project)
    status, report = report_of("verify", project, "--run", "python train.py", "--steps", "4")
    assert_no_alarm(status, report)
    assert len(report["verification"]["training"]["steps"]) == 4
    assert snapshot(project) == before


SAVES_UNSET_MEMORY = """\
leftovers = [torch.full((300,), float(os.getpid())) for _ in range(50)]
del leftovers
torch.save([torch.Tensor(300) for _ in range(50)], "checkpoints/curves.pt")
"""


def test_memory_that_the_script_never_sets_raises_no_alarm(project, monkeypatch):
    monkeypatch.setattr(comparison, "_NUDGES", ())  # in earnest, a repeat often finds the same leftovers
    saves = ("train_set, val_set =", SAVES_UNSET_MEMORY + "train_set, val_set =")
    assert_no_alarm(*verified(Migration((saves,), by_tool=True), project, "--steps", "2"))


def test_the_textbook_with_its_own_random_numbers_raises_no_alarm(project):
    status, report = verified(RIGHT["textbook, unseeded and augmented"], project)
    assert_no_alarm(status, report)
    assert "each sample and each replica" in " ".join(report["verification"]["training"]["held_fixed"])


ON_ONE_GPU = ("DataParallel(net)", "DataParallel(net, device_ids=[0])")


def test_batch_norm_on_one_gpu_takes_no_second_run_of_the_branch(project):
    status, report = verified(Migration((ON_ONE_GPU,), by_tool=True), project, "--steps", "3")
    training = report["verification"]["training"]
    assert (status, training["differences"], len(training["steps"])) == (0, [], 3)
    assert "BatchNorm" in training["held_fixed"][-1]
    assert len(list(project.glob(".git/migrate-ddp/migrate-ddp/verify/training-*-after*-rank-0.log"))) == 1


def test_a_wrong_gradient_is_caught_behind_batch_norm_on_one_gpu(project):
    doubled = ("loss.backward()", "(2 * loss).backward()")
    migration = Migration((ON_ONE_GPU,), (doubled,), "gradient", 1, "2 times", by_tool=True)
    assert_caught(migration, *verified(migration, project, "--steps", "3"))


def test_a_gradient_that_adam_hides_is_caught(project):
    migration = WRONG["gradient off by 2 under Adam"]
    status, report = verified(migration, project)
    assert_caught(migration, status, report)
    first = report["verification"]["training"]["steps"][0]
    assert first["gradient_difference"] == pytest.approx(1)
    assert first["tolerance"] < 1e-3


def test_a_checkpoint_that_every_rank_saves_is_caught(project):
    migration = WRONG["every rank saves"]
    assert_caught(migration, *verified(migration, project))


def test_a_branch_that_cannot_resume_is_caught_and_a_librarys_warning_is_not(project):
    broken, warns = WRONG["resumes into the bare model"], RIGHT["textbook, a library warns on each rank"]
    assert_caught(broken, *verified(replace(broken, both=broken.both + warns.both), project, "--steps", "3"))


def test_a_hang_is_ended_and_placed(project, monkeypatch):
    monkeypatch.setattr(Trace, "patience", property(lambda original: 2 + 2 * original.seconds))
    status, report = verified(WRONG["hang"], project)
    assert_caught(WRONG["hang"], status, report)
    assert "inside all_reduce() in step 4; rank 1 stood at train.py:" in str(report)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("raise ValueError('no data')", "failed before its first step: ValueError: no data (train.py:1)"),
        ("print('nothing to do')", "ended without calling a model"),
        ("import time; time.sleep(100)", "made no step in 2 s"),
    ],
)
def test_an_original_that_does_not_train_is_no_pass(project, script, reason):
    with_branch(project, {"train.py": script}, {"train.py": f"{script}\n"})
    status, report = report_of("verify", project, "--run", "train.py", "--timeout", "2")
    assert (status, report["verdict"]) == (2, "not verified")
    assert reason in reasons(report)


@pytest.mark.parametrize("command", ["absent.py", "torchrun train.py", "bash train.sh", "-m absent", "'"])
def test_a_command_that_names_no_script_is_refused(project, command):
    with_branch(project, {"train.py": "", "train.sh": ""}, {"train.py": "\n"})
    result = cli("verify", project, "--run", command)
    assert result.exit_code == 2
    assert "train.py" in result.stderr


def test_without_a_comparison_the_report_offers_one(project):
    git(Migration().commit_to(project), "branch", "-D", "migrate-ddp")
    _, report = report_of("migrate", project, "--no-verify")
    assert report["verdict"] == "not verified"
    assert report["verify_commands"] == [f"migrate-ddp verify '{project}' --run 'train.py ARGS'"]


def test_a_command_for_90_long_epochs_is_shortened_and_reaches_its_end(project):
    status, report = verified(RIGHT["tool, 90 long epochs"], project)
    assert_no_alarm(status, report)
    training = report["verification"]["training"]
    assert training["shortened"] == ["epochs = 3", "batch_size = 8", "5 batches of each loader"]
    assert len(training["steps"]) == 15


WITH_ITS_OWN_PATH = """\
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, default=-1)
rank = parser.parse_args().local_rank
torch.manual_seed(0)
model, batch = torch.nn.Linear(4, 2), torch.randn(6, 4)
if rank == -1:
    model = torch.nn.DataParallel(model.cuda())
else:
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl")
    model, batch = torch.nn.parallel.DistributedDataParallel(model.cuda()), batch.chunk(2)[rank]
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(batch.cuda()).square().mean().backward()
optimizer.step()
"""


def test_a_scripts_own_distributed_path_is_compared_with_data_parallel(project):
    commit(project, {"train.py": WITH_ITS_OWN_PATH})
    own_path = "--own-path=--local_rank=$LOCAL_RANK"
    _, report = report_of("verify", project, "--branch", "HEAD", "--run", "train.py", own_path)
    assert report["verification"]["evidence"][0]["verdict"] == "passed", reasons(report)
    assert report["verification"]["training"]["command_after"].startswith("torchrun")


BACKS_UP_ITS_CODE = """
import glob, shutil
if globals().get("rank", 0) == 0:
    os.makedirs("code", exist_ok=True)
    for script in glob.glob("*.py"):
        shutil.copyfile(script, f"code/{script}")
    with open("code/config.py", "w") as file:
        file.write("trained = True\\n" * 2)
"""


def test_a_backup_of_the_runs_own_code_is_no_result(project):
    repeated_line = ("import glob, shutil\n", "import glob, shutil\n" * 2)
    migration = Migration(after=(repeated_line,), ending=BACKS_UP_ITS_CODE, by_tool=True)
    assert_no_alarm(*verified(migration, project))


def test_a_backup_of_patched_code_is_no_result(project):
    repeated_line = ("import glob, shutil\n", "import glob, shutil\n" * 2)
    Migration(after=(repeated_line,), ending=BACKS_UP_ITS_CODE, by_tool=True).commit_to(project)
    patch = patch_of(project, {"train.py": (project / "train.py").read_text() + "print('patched')\n"})
    assert_no_alarm(*report_of("verify", project, "--run", "train.py", "--patch", patch))


def test_a_python_file_that_the_run_composes_is_a_result(project):
    migration = Migration(
        after=(('n" * 2', 'n" * 4'),), ending=BACKS_UP_ITS_CODE, kind="file", says="4 lines"
    )
    assert_caught(migration, *verified(migration, project))

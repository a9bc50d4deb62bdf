"""Without --run, the training command comes from the README, the shell scripts or the defaults."""

import shlex
import subprocess
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from codemods.analysis.source.files import Source
from migrate_ddp.project.discovery import Sources
from migrate_ddp.results import Evidence, Training
from migrate_ddp.verify import checks
from migrate_ddp.verify.training import budget, labels
from migrate_ddp.verify.training.command import Command
from migrate_ddp.verify.training.finding.candidates import candidates
from tests.app.helpers import commit, reasons, report_of
from tests.helpers import as_files

SCRIPT = """
import argparse, os
{early}
import torch
parser = argparse.ArgumentParser()
{options}
args = parser.parse_args()
{setup}
model = torch.nn.Linear(4, 2).cuda()
if {condition}:
    model = torch.nn.DataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(getattr(args, "epochs", 1)):
    for inputs in torch.utils.data.DataLoader(torch.randn(640, 4), 64, num_workers=2):
        optimizer.zero_grad()
        model(inputs.cuda()).square().mean().backward()
        optimizer.step()
"""


def script(*options, condition="True", setup="", early=""):
    declared = "\n".join(f"parser.add_argument({it})" for it in options)
    return SCRIPT.format(options=declared, condition=condition, setup=setup, early=early)


def found(files):
    documents = [Source(path, text.encode()) for path, text in files.items() if path.endswith((".md", ".sh"))]
    code = {path: text for path, text in files.items() if path.endswith((".py", ".sh"))}
    return candidates(Sources(Path("project"), as_files(code)), documents, files, code, gpus=2)


@pytest.mark.parametrize(
    ("options", "readme", "arguments"),
    [
        ((), "Run `python train.py --lr 1` to start.", "--lr 1"),
        ((), "Then use python train.py to start", ""),
        ((), "git clone x\r\ncd x\r\n$ python train.py \\\r\n  --lr 1 > log # fast\r\n", "--lr 1"),
        ((), "python train.py --resume last.pt\npython train.py --lr 1 [--seed 3]", "--lr 1"),
        ((), "python train.py GPUS (0,1) SIZE (8, 8) LR 1", "GPUS '(0,1)' SIZE '(8, 8)' LR 1"),
        ((), "python train.py GPUS '(0,1)'", "GPUS '(0,1)'"),
        ((), "python train.py --set imagenet\npython train.py --set cifar10", "--set cifar10"),
        (("'data'",), "python train.py [imagenet-folder with train]", "IMAGENET-FOLDER_WITH_TRAIN"),
        (("'data'", "'--n', type=int, required=True"), "", "DATA --n 1"),
        (("'--data', default='d'",), "python train.py --data <path> --lr 1", "--lr 1"),
        (("'--data'",), "python train.py --data=$DATA", "--data=DATA"),
        (("'--data'",), "python train.py --data /home/author/no/such/sets", "--data SETS"),
        (("'--data'",), "ROOT=sets\npython train.py --data ${ROOT}/a", "--data sets/a"),
        (("'--set', required=True, choices=['lsun', 'mnist']",), "", "--set mnist"),
        (("'--config'",), "python train.py --config configs/{NAME}.yml", "--config configs/cifar.yml"),
        (("'--config'",), "python train.py --config configs/bigg.yml", "--config configs/big.yml"),
        (("'--cuda', action='store_true'", "'--ngpu', type=int, default=1"), "", "--cuda --ngpu 2"),
        (("'--no-cuda', action='store_true'",), "python train.py --no-cuda", ""),
        (("'--gpu_ids', default='0'", "'--batchSize', default=1"), "", "--gpu_ids 0,1 --batchSize 4"),
        (("'--gpus', nargs='+'",), "python train.py --gpus 4 5 6 7 --lr 1", "--lr 1 --gpus 0 1"),
        (("'--gpu', type=int, default=0", "'--device', default='cuda:0'"), "", ""),
    ],
)
def test_the_likeliest_command(options, readme, arguments):
    files = {
        "train.py": script(*options),
        "README.md": readme,
        "configs/big.yml": "",
        "configs/cifar.yml": "",
    }
    assert found(files)[0].run == f"python train.py {arguments}".strip()


def test_the_flag_that_guards_the_wrap_is_added():
    options = "'--wide_dp', action='store_true'", "'--verbose', action='store_true'"
    [only] = found({"train.py": script(*options, condition="args.wide_dp")})
    assert (only.run, only.source) == ("python train.py --wide_dp", "the script's defaults")


def test_a_shell_script_gives_its_folder_and_only_the_variables_that_name_data():
    reads = "os.environ['DATA_DIR'], os.environ['LD_LIBRARY_PATH'], os.environ['BASH_ENV']"
    launch = "export DATA_DIR='my sets' \nexport LD_LIBRARY_PATH=x\ncd src\nBASH_ENV=x python train.py $@"
    best = found({"src/train.py": script(setup=reads), "go.sh": launch})[0]
    assert (best.run, best.source) == ("cd src && DATA_DIR='my sets' python train.py", "go.sh, line 4")


@pytest.mark.parametrize(
    "arguments",
    [
        "--a $(touch harm)",
        "--a `touch harm`",
        '--a "; touch harm; "',
        "--a '$(touch harm)' --b \"it's\"",
        "--a 1; touch harm",
        "--a 1 && touch harm",
        "--a 1 | tee harm",
        "--a 1 >harm",
        "--a x>harm",
    ],
)
def test_a_shell_runs_nothing_that_a_document_says(tmp_path, arguments):
    line = f"DATA_DIR=$(touch harm) python train.py {arguments}"
    files = {"train.py": script(setup="os.environ['DATA_DIR']"), "README.md": line, "go.sh": line}
    files["docs/more.md"] = f"DATA_DIR='x;>harm' python train.py {arguments}"
    for candidate in found(files):
        command = Command.parse(candidate.run, as_files(files)).started_by("true")
        subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def without_starts(monkeypatch):
    """They have tests of their own, and import torch twice."""
    monkeypatch.setattr(checks, "verify_by_starting", lambda *_: (None, (), {}))


def test_a_bare_migration_compares_the_training(project, without_starts):
    options = "'--parallel', action='store_true'", "'--epochs', type=int, default=1"
    train = script(*options, condition="args.parallel")
    launch = "#!/bin/sh\n\npython train.py --epochs 90 --parallel\n"
    status, report = report_of("migrate", commit(project, {"train.py": train, "go.sh": launch}))
    training, evidence = report["verification"]["training"], report["verification"]["evidence"][0]
    assert (status, evidence["verdict"], len(training["steps"])) == (0, "passed", 4), reasons(report)
    assert training["command_before"] == "python train.py --epochs 90 --parallel"
    assert training["command_source"] == "go.sh, line 3"
    assert {"epochs = 2", "4 samples in a batch", "no loader workers"} < set(training["shortened"])
    assert shlex.split(evidence["next_command"])[-2:] == ["--run", training["command_before"]]


def installed_as(name, first=""):
    imports, _, body = script("'--epochs', type=int, default=1").partition("import torch\n")
    return {
        "setup.py": f"setup(entry_points={{'console_scripts': ['{name} = nets.cli:main']}})",
        "nets/__init__.py": "",
        "nets/cli.py": f"{imports}import torch\ndef main():\n" + textwrap.indent(f"{first}\n{body}", "    "),
        "README.md": f"```\n$ {name} --epochs 90\n```",
    }


def test_an_installed_command_is_found_and_trained(project, without_starts):
    status, report = report_of("migrate", commit(project, installed_as("fit-net")))
    training = report["verification"]["training"]
    assert (status, report["verdict"], len(training["steps"])) == (0, "passed", 4), reasons(report)
    assert training["command_before"] == "fit-net --epochs 90"
    assert training["command_after"] == "torchrun --nproc-per-node 2 --no-python fit-net --epochs 90"
    assert report["launch_commands"] == ["torchrun --nproc-per-node 2 --no-python fit-net"]


def test_an_installed_command_is_started_on_several_ranks(project, monkeypatch):
    monkeypatch.setattr(checks, "search", lambda *_: None)
    files = installed_as("fit-net", first="assert 'DDP_SUPPORT_JOINED' not in os.environ")
    _, report = report_of("migrate", commit(project, files))
    start = report["verification"]["starts"][0]
    assert (start["command"], start["effect"]) == (
        "torchrun --nproc-per-node 2 --no-python fit-net",
        "broken",
    )


def test_an_error_that_a_cut_causes_is_not_the_reason_given(project, without_starts):
    check = "assert len(next(iter(torch.utils.data.DataLoader(range(640), 64)))) == 64, 'cut'\n1 / 0"
    _, report = report_of("migrate", commit(project, {"train.py": script(setup=check)}))
    assert "before its first step: ZeroDivisionError" in reasons(report)


def test_a_cut_that_may_cause_the_error_is_named(project, without_starts):
    check = "assert len(torch.cat(list(torch.utils.data.DataLoader(range(640), 64)))) == 640"
    _, report = report_of("migrate", commit(project, {"train.py": script(setup=check)}))
    assert "Its loaders were cut short" in reasons(report)
    _, report = report_of("verify", project, "--run", "train.py", "--steps", "2")
    assert report["verdict"] == "passed", reasons(report)


FILLS_FEATURES = """
features, probe = torch.zeros(16, 1), torch.nn.Linear(1, 1).eval()
for index, rows in enumerate(torch.utils.data.DataLoader(torch.ones(16, 1), args.batch)):
    features[index * args.batch : (index + 1) * args.batch] = probe(rows).detach()
assert features.all()
"""


def test_a_pass_over_all_the_data_before_the_training_gets_every_batch(project, without_starts):
    train = script("'--batch', type=int, default=8", setup=FILLS_FEATURES)
    status, report = report_of("migrate", commit(project, {"train.py": train}))
    shortened = report["verification"]["training"]["shortened"]
    assert (status, report["verification"]["training"]["differences"]) == (0, []), reasons(report)
    assert "batch = 4" in shortened and "2 batches of each loader" not in shortened


def test_a_command_that_the_script_rejects_is_not_the_reason_given(project, without_starts):
    files = {"train.py": script(setup="open('sets/a.csv')"), "README.md": "python train.py --renamed"}
    _, report = report_of("migrate", commit(project, files))
    assert "`sets/a.csv` is missing" in reasons(report)


def test_a_found_command_that_takes_too_long_is_ended(project, monkeypatch, without_starts):
    monkeypatch.setattr(budget, "_SECONDS", 0.1)
    train = script(
        early="import time; 'MIGRATE_DDP_TRAINING' in os.environ and time.sleep(600); import absent"
    )
    _, report = report_of("migrate", commit(project, {"train.py": train}))
    assert report["verdict"] == "not verified"
    assert "that a command gets without --run" in reasons(report)


@pytest.mark.parametrize(
    ("is_by_tool", "has_split", "verdict", "says"),
    [
        (True, True, "failed", "It departs."),
        (True, False, "not verified", "The original never split a batch"),
        (False, True, "not verified", "The branch was made by hand"),
    ],
)
def test_a_difference_fails_only_if_the_guess_cannot_cause_it(
    monkeypatch, is_by_tool, has_split, verdict, says
):
    monkeypatch.setattr(labels, "is_by_tool", lambda *_: is_by_tool)
    guess = SimpleNamespace(runner=SimpleNamespace(steps=None), candidate=SimpleNamespace(source="go.sh"))
    trace, request = SimpleNamespace(all=lambda _: []), SimpleNamespace(one_device=False)
    original = SimpleNamespace(on_one_device=not has_split, request=request, trace=trace)
    failure = (
        Evidence("training", "failed", "It departs."),
        Training("", "", "the original on 2 virtual GPUs"),
    )
    evidence, _ = labels.as_found(*failure, guess, original, "branch")
    assert (evidence.verdict, evidence.summary.startswith(says)) == (verdict, True)

"""The commands and settings in the manual work as they are written."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from codemods import rules
from migrate_ddp.batch.targets import Targets
from migrate_ddp.cli import main
from migrate_ddp.project import settings
from tests.app.helpers import BROKEN, commit, git, write
from tests.helpers import rewritten

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page.read_text("utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}

RUN = re.compile(r"migrate-ddp |git switch |torchrun .*train\.py|python train\.py|pytest --virtual-gpus ")
NOT_RUN = {
    r"pip install ": "it changes the environment",
    r"pytest -n ": "it is this suite",
    r"migrate-ddp demo$": "test_corpus.py runs it, and it is slow",
    r"migrate-ddp .* --pr$": "it pushes to a host; test_sharing.py has a stand-in",
    r"migrate-ddp .* --launcher \"srun ": "it needs Slurm; tests/cluster starts one",
    r"export GLOO_SOCKET_IFNAME=|DDP_VISIBLE_DEVICES=": "it needs GPUs; tests/cluster has virtual ones",
    r"migrate-ddp migrate COPY ": "it is a pattern for other people's repositories",
    r"MIGRATE_DDP_VIRTUAL_GPU_ROUNDING=": "the tests of virtual GPUs run that mode",
    r"migrate-ddp .* --own-path=": "it needs a script with such a path; test_training.py has one",
    r"python (-m )?benchmarks\b": "it is a benchmark",
}

TRAINING = {
    "train.py": """\
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = torch.nn.DataParallel(torch.nn.Linear(2, 1)).to(device)
        for batch in torch.randn(2, 4, 2):
            model.zero_grad()
            model(batch.to(device)).square().mean().backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
        print("Trained.")
        """
}
# Each process that imports torch costs seconds, so only the first migration trains a model.
WITHOUT_TORCH = {
    "loss.py": BROKEN,
    "train.py": """\
        import os

        if os.environ.get("RANK", "0") == "0":
            print("Trained.")
        """,
}
ON_TWO_GPUS = {"test_gpus.py": "import torch\ndef test_two(): assert torch.cuda.device_count() == 2\n"}


def blocks(page, *languages):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", PAGES[page], re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def commands(page):
    lines = "".join(blocks(page, "sh", "bash", "shell", "console", "")).replace("\\\n", "").splitlines()
    parts = (part.strip() for line in lines for part in re.sub(r"(^|\s)#.*", "", line).split(" && "))
    return [part for part in parts if part]


def is_listed(command):
    return any(re.match(pattern, command) for pattern in NOT_RUN)


def to_run(page):
    return [command for command in commands(page) if RUN.match(command) and not is_listed(command)]


EVERY_COMMAND = [command for page in PAGES for command in commands(page)]


def test_every_command_is_run_or_listed_with_its_reason():
    assert [command for command in EVERY_COMMAND if not (RUN.match(command) or is_listed(command))] == []


@pytest.mark.parametrize("command", [it for it in EVERY_COMMAND if it.startswith("migrate-ddp ")])
def test_click_takes_the_command(command):
    _, name, *arguments = shlex.split(re.split(" [|>] ", command)[0])
    context = main.commands[name].make_context(name, ["2" if word == "N" else word for word in arguments])
    assert context.args == []


@pytest.fixture
def home(tmp_path, monkeypatch):
    variables = {
        "HOME": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        # Nothing leaves this machine.
        "PET_LOCAL_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "GIT_ALLOW_PROTOCOL": "file",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    return tmp_path


def outcome(command, folder):
    done = subprocess.run(
        command, shell=True, cwd=folder, input="y\n", capture_output=True, text=True, timeout=300
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if to_run(page)])
def test_the_commands_of_a_page_work_in_turn(page, home):
    trains = page == "first-migration.md"
    project = commit(home / "lab/paper", TRAINING if trains else WITHOUT_TORCH)
    write(home, {"path/to/.keep": ""}).joinpath("path/to/repo").symlink_to(project)
    if any(command.startswith("pytest") for command in to_run(page)):
        write(project, ON_TWO_GPUS)
    for command in to_run(page):
        status, output = outcome(command, home if "path/to/repo" in command else project)
        has_findings = re.fullmatch(r"migrate-ddp ((check|diff)[^|]*|batch .* --dry-run)", command)
        assert status == bool(has_findings), f"{command}\n{output}"
        assert "Traceback" not in output
        if "--run" in command or (trains and command.startswith("migrate-ddp migrate")):
            assert ("Verification: passed" if trains else "Training the original") in output
            assert git(project, "branch", "--list", "migrate-ddp")
        elif command.endswith("train.py"):
            assert output.count("Trained.") == 1
        elif command.endswith(".sarif"):
            assert json.loads((project / command.split()[-1]).read_text())["runs"][0]["results"]
        elif command.endswith("git apply"):
            assert git(project, "diff", "--name-only") == "loss.py"


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "toml")])
def test_settings_load(text, project):
    if "[tool.migrate-ddp]" in text:
        assert settings.load(write(project, {"pyproject.toml": text}), {}) != settings.Settings(project)
    else:
        assert list(Targets([], [write(project, {"lab.toml": text}) / "lab.toml"], {}))


def test_the_rules_that_comments_silence_exist():
    code = "".join(text for page in PAGES for text in blocks(page, "python"))
    assert rules.named(re.findall(r"migrate-ddp: ignore\[(.*?)\]", code))


def test_the_hook_that_is_shown_exists():
    shown = [yaml.safe_load(text) for page in PAGES for text in blocks(page, "yaml") if "hooks:" in text]
    offered = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_bytes())
    assert [it["repos"][0]["hooks"][0]["id"] for it in shown] == [hook["id"] for hook in offered]


def test_the_readme_shows_the_real_diff():
    [diff] = blocks("README.md", "diff")
    before, after = (re.sub(rf"(?m)^[{sign}].*\n|^.", "", diff) for sign in "+-")
    assert rewritten({"train.py": before}, shard=True)["train.py"].decode() == after

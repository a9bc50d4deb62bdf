"""Samples and stand-ins for the tests of review, batch and sharing."""

import glob
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.app.helpers import git, write

TWO_FAULTS = """\
import torch.nn.functional as F


def error(output, target):
    loss = F.mse_loss(output, target)
    return loss.data[0]


def distance(output, target):
    loss = F.l1_loss(output, target)
    return loss.data[0]
"""

UNSAFE = """\
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(2, 2), nn.Linear(2, 2)]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x
"""

TRAINING = {
    "train.py": """\
        import torch
        from checkpoints import store

        model = torch.nn.DataParallel(torch.nn.Linear(2, 2)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in torch.randn(3, 4, 2):
            model(batch.cuda()).sum().backward()
            optimizer.step()
        store(model)
        """,
    "checkpoints.py": """\
        import torch


        def store(model):
            torch.save(model.state_dict(), "model.pt")
        """,
}

_GH = """\
import json, pathlib, sys

calls = pathlib.Path(__file__).with_name("calls")
opened = calls.exists() and '"create"' in calls.read_text()
with calls.open("a") as file:
    print(json.dumps({"arguments": sys.argv[1:], "body": sys.stdin.read()}), file=file)
url = "https://example.invalid/pull/1"
listed = [{"url": "of a fork", "isCrossRepository": True}, {"url": url, "isCrossRepository": False}]
print(json.dumps(listed[: 1 + opened]) if sys.argv[2] == "list" else url)
"""


def program(folder, monkeypatch, name, text):
    (write(folder / "bin", {name: text}) / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")


def stand_in_gh(folder, monkeypatch):
    """Returns a function that lists the calls so far."""
    program(folder, monkeypatch, "gh", f"#!{sys.executable}\n{_GH}")
    return lambda: [json.loads(line) for line in (folder / "bin/calls").read_text().splitlines()]


def with_remote(project):
    remote = project.parent / f"{project.name}.git"
    git(project, "clone", "--bare", ".", str(remote))
    git(project, "remote", "add", "origin", str(remote))
    return remote


def on_branch(project, path, branch="migrate-ddp"):
    return subprocess.check_output(["git", "show", f"{branch}:{path}"], cwd=project, text=True)


def is_over(pid):
    """Waits for a process to end. In a container, nothing may reap it."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for _ in range(600):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.1)
        return False
    return True


def wait_for(folder, name, process):
    """The text that a run writes to a file in its copy, which is made somewhere in `folder`."""
    while True:
        for file in glob.glob(f"{glob.escape(str(folder))}/*/copy/*/{name}"):
            if text := Path(file).read_text():
                return text
        assert process.poll() is None, f"it ended without writing {name}"
        time.sleep(0.05)

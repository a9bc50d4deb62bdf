"""Converted programs keep their checkpoints and hang nobody when a signal or an error strikes one rank."""

import json
import os
import signal
import stat
from inspect import cleandoc
from pathlib import Path

import pytest
import torch

from tests.helpers import findings, rewritten, write
from tests.support.launching import run

HERE = Path(__file__).parent
# `strike` is in a package that the conversion does not see. It acts on one rank, or in the original.
START = """\
import os, signal, sys, time
import torch
from torch import nn
from strikes import Slow, Strike, strike

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 4), Strike(), nn.Linear(4, 2)).double()
model = nn.DataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
def save(step, extra=None):
    torch.save({"model": model.state_dict(), "step": step, "extra": extra}, "last.pt")
def train_step(step):
    net[1].step = step
    optimizer.zero_grad()
    out = model(torch.arange(24.0).view(6, 4).add(step).sin().double())
    strike("loss", step)
    out.square().mean().backward()
    optimizer.step()
    strike("step", step)
save(-1)
"""
SKIPS_A_BATCH = """
    for step in range(5):
        try:
            train_step(step)
        except RuntimeError as error:
            print(step, type(error).__name__)
            continue
    save(step)
"""
SAVES_IN_FINALLY = """
    try:
        for step in range(5):
            train_step(step)
    finally:
        save(step)
"""
STOPS_EARLY = """
    try:
        for step in range(5):
            train_step(step)
    except KeyboardInterrupt:
        print("stopping")
    strike("end", 2)
    save(step)
"""
HANDLER_SAVES = """
    def on_term(number, frame):
        strike("end", 2)
        print("saving")
        save(step)
        sys.exit(0)
    signal.signal(signal.SIGTERM, on_term)
    for step in range(5):
        train_step(step)
        time.sleep(float(os.environ.get("PAUSE", 0)) * (step == 2))
"""
SETS_A_FLAG = """
    asked = []
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(1))
    for step in range(5):
        train_step(step)
        if asked:
            save(step)
            break
"""
WORKER_DIES = """
    from strikes import Fatal
    try:
        for step, batch in enumerate(torch.utils.data.DataLoader(Fatal(), 4, num_workers=1)):
            model(batch).sum().backward()
    finally:
        save(2)
"""
FULL_DISK = """
    for text in "short", "long" * 10**5:
        try:
            with open("/dev/full", "w") as file:
                file.write(text)
        except OSError as error:
            print(error.errno)
            train_step(0)
    save(2)
"""
SAVES_TO_AN_OPEN_FILE = """
    with open("last.pt", "wb") as file:
        torch.save({"step": 2, "extra": Slow()}, file)
"""
FALLBACK = "torch.autograd.grad(model(torch.ones(2, 4).double()).sum(), model.parameters())\n"
SLOW_SAVE = "train_step(0)\nsave(2, Slow())"
# The program, and what strikes: the places, the error or the signal, and the ranks.
JOBS = {
    **{f"memory {it}": (SKIPS_A_BATCH, f"{it} memory 1") for it in ("forward", "loss", "backward")},
    "memory on rank 0": (SKIPS_A_BATCH, "backward memory 0"),
    "memory with the fallback": (FALLBACK + cleandoc(SKIPS_A_BATCH), "backward memory 1"),
    "memory ends the run": (SAVES_IN_FINALLY, "backward memory 1"),
    "rank dies": (SAVES_IN_FINALLY, "loss SIGKILL 1"),
    "worker dies": (WORKER_DIES, "load SIGKILL 0,1"),
    "ctrl-c": (STOPS_EARLY, "forward,end SIGINT 1"),
    "handler": (HANDLER_SAVES, "forward,end SIGTERM 0,1"),
    "handler in a long pause": (HANDLER_SAVES, "step SIGTERM 0,1"),
    "flag": (SETS_A_FLAG, "forward SIGUSR1 1"),
    "full disk": (FULL_DISK, "nowhere memory 0"),
    "open file": (SAVES_TO_AN_OPEN_FILE, "nowhere memory 0"),
    "killed with an open file": (SAVES_TO_AN_OPEN_FILE, "save SIGKILL 0"),
    "terminated in a save": (SLOW_SAVE, "save SIGTERM 0"),
    "killed in a save": (SLOW_SAVE, "save SIGKILL 0"),
    "links": ("save(2)", "nowhere memory 0"),
    "hard links": ("save(2)", "nowhere memory 0"),
}
SKIPPING = [name for name, (program, _) in JOBS.items() if "except RuntimeError" in program]


def script(program):
    return {"train.py": (START + cleandoc(program) + "\n").encode()}


def planned(folder, files, ranks, strikes, **variables):
    variables |= {"STRIKE": strikes}
    return {
        "folder": str(write(folder, files)),
        "ranks": ranks,
        "command": ["train.py"],
        "variables": variables,
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("interruptions")
    plan = [planned(root / "original", script(SKIPS_A_BATCH), 0, "loss memory 0")]
    for name, (program, strikes) in JOBS.items():
        pause = {"PAUSE": "100"} if "pause" in name else {}
        plan.append(planned(root / name, rewritten(script(program), "ddp"), 2, strikes, **pause))
    for name, link in ("links", os.symlink), ("hard links", os.link):
        (root / name / "kept.pt").touch(0o640)
        link(root / name / "kept.pt", root / name / "last.pt")
    (root / "plan.json").write_text(json.dumps(plan))
    path = os.pathsep.join([str(HERE.parents[1]), str(HERE / "installed")])
    run([HERE / "forking.py", "plan.json"], root, PYTHONPATH=path)
    return root


def outcome(folder):
    codes = json.loads((folder / "codes.json").read_text())
    assert -signal.SIGALRM not in codes, "it hung"
    return codes, (folder / "stdout0").read_text(), torch.load(folder / "last.pt")


@pytest.mark.parametrize("name", SKIPPING)
def test_all_ranks_skip_the_batch_on_which_one_ran_out_of_memory(root, name):
    codes, output, saved = outcome(root / name)
    assert (codes, output) == ([0, 0], "2 OutOfMemoryError\n"), (root / name / "stderr0").read_text()
    torch.testing.assert_close(saved["model"], outcome(root / "original")[2]["model"])


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("ctrl-c", "stopping\n"),
        ("handler", "saving\n"),
        ("handler in a long pause", "saving\n"),
        ("flag", ""),
        ("full disk", "28\n28\n"),
        ("open file", ""),
    ],
)
def test_the_script_saves_once_and_ends_well(root, name, printed):
    codes, output, saved = outcome(root / name)
    assert (codes, output, saved["step"]) == ([0, 0], printed, 2), (root / name / "stderr0").read_text()


@pytest.mark.parametrize("name", ["memory ends the run", "rank dies", "worker dies", "terminated in a save"])
def test_rank_zero_saves_before_the_job_fails(root, name):
    codes, _, saved = outcome(root / name)
    assert codes[0] != 0 and saved["step"] == 2


@pytest.mark.parametrize("name", ["killed in a save", "killed with an open file"])
def test_a_save_that_is_killed_leaves_the_old_checkpoint(root, name):
    codes, _, saved = outcome(root / name)
    assert codes[0] == -signal.SIGKILL and saved["step"] == -1


@pytest.mark.parametrize("name", ["links", "hard links"])
def test_a_save_keeps_links_and_modes_and_leaves_no_draft(root, name):
    kept = root / name / "kept.pt"
    assert kept.samefile(root / name / "last.pt") and torch.load(kept)["step"] == 2
    assert stat.S_IMODE(kept.stat().st_mode) == 0o640
    assert not list((root / name).glob(".ddp*"))


@pytest.mark.parametrize(
    ("program", "helper"),
    [
        ("try:\n    train_step(0)\nexcept Exception:\n    save(0)\n    raise", "share_interrupts"),
        ("import atexit\natexit.register(save, 0)\ntrain_step(0)", "share_interrupts"),
        (
            "class Log:\n    def __exit__(self, *_): save(0)\nwith Log():\n    train_step(0)",
            "share_interrupts",
        ),
        (
            "\nfor step in range(9):\n    try:\n        train_step(step)\n    except:\n        pass",
            "share_errors",
        ),
        ("def fit():\n    try:\n        train_step(0)\n    except:\n        pass\nfit()", "share_errors"),
        ("def fit():\n    try:\n        while 1: train_step(0)\n    except:\n        pass\nfit()", ""),
        ("try:\n    train_step(0)\nfinally:\n    print('done')", ""),
        ("try:\n    train_step(0)\nexcept Exception as error:\n    print(error)", ""),
        ("try:\n    train_step(0)\nexcept RuntimeError:\n    print('failed')\n    raise", ""),
        ("try:\n    train_step(0)\nexcept StopIteration:\n    pass", ""),
        ("try:\n    model.load_state_dict({})\nexcept RuntimeError:\n    pass\ntrain_step(0)", ""),
    ],
)
def test_only_code_that_saves_or_goes_on_is_edited(program, helper):
    files = rewritten(script(program), "ddp")
    helpers = [it for it in ("share_interrupts", "share_errors") if it in files["train.py"].decode()]
    assert helpers == [helper] * bool(helper)
    assert not findings(files, "ddp")

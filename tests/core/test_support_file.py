"""How ddp_support.py is written, added to, and brought up from an earlier release."""

import ast
import subprocess
import sys

import pytest

from codemods import engine
from codemods.analysis.source.files import Module
from codemods.editing.bundle import all_names, bundle
from codemods.editing.support_library import library
from codemods.editing.transformer import EditError
from codemods.options import Options
from tests.helpers import as_files, rewritten

GUARDED = "def report(loss): return loss.data[0]"
# What 0.1.0 and 0.2.0 wrote for `is_distributed`.
EARLIER = '''"""Helpers for running this repository on several GPUs. They need only torch.

Added by migrate-ddp. The file is yours: edit it freely.
"""

from __future__ import annotations

import multiprocessing
import os
import threading


# Set by setup() and inherited by child processes, which must not join the job again.
_JOINED = "DDP_SUPPORT_JOINED"


class _Job(threading.local):
    """`alone` is per thread; the class attributes are shared by the whole process."""

    pid: int | None = None  # of the process that joined, so a forked worker is told apart
    stopped = False
    alone = False


def is_distributed() -> bool:
    """Whether this is a rank of a torchrun job, or a loader worker of one."""
    if _Job.pid is not None:
        return True
    return _JOINED in os.environ and multiprocessing.current_process().name != "MainProcess"
'''


def after_a_fix(support):
    return rewritten({"model.py": GUARDED, "ddp_support.py": support.encode()})["ddp_support.py"].decode()


def test_it_holds_only_what_is_used():
    support = rewritten(GUARDED)["ddp_support.py"].decode()
    assert [node.name for node in ast.parse(support).body if hasattr(node, "name")] == ["first_item"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_unedited_one_from_another_release_is_replaced(newline, monkeypatch):
    today = bundle(["is_distributed", "first_item"])
    with monkeypatch.context() as patch:
        patch.setattr("codemods.editing.bundle.__version__", "0.2.9")
        patch.setattr("codemods.editing.bundle._closure", lambda *_: ("", "\ndef is_distributed(): ...\n"))
        other = bundle(["is_distributed"])
    assert after_a_fix(other.replace("\n", newline)) == today.replace("\n", newline)


def test_one_that_was_moved_away_is_made_whole_again():
    script = "import torch\nnet = torch.nn.DataParallel(net)\nfit(net)\n"
    converted = rewritten({"train.py": script})["train.py"] + b"torch.save(net, 'a')\n"
    assert rewritten({"train.py": converted})["ddp_support.py"].decode() == bundle(
        ["setup", "parallelize", "save"]
    )


@pytest.mark.parametrize("original", [EARLIER, bundle(["is_distributed"])], ids=["earlier", "today's"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import os\n", "import os  # mine\n"),
        ("import os\n", "import os\nimport mine\n"),
        ("import os\n", "import os\n\nos.umask(0)\n"),
        ("class _Job", "class _Job_"),
        ("edit it freely.", "edit it freely. We did."),
    ],
)
def test_an_edited_one_is_only_added_to(original, old, new):
    mine = original.replace(old, new)
    support = after_a_fix(mine)
    assert mine != original and support.startswith(mine) and "def first_item" in support


def test_new_code_never_leans_on_an_earlier_releases_private_helpers():
    with pytest.raises(EditError, match="another release"):
        bundle(["barrier"], Module("ddp_support.py", f"{EARLIER}# mine\n".encode()))
    mine = bundle(["is_distributed"]).replace("pid = None", "pid = 0")
    assert "def rank" in bundle(["rank"], Module("ddp_support.py", mine.encode()))


def test_a_script_is_then_left_whole_and_the_cause_is_named():
    script = "import torch\nnet = torch.nn.DataParallel(torch.nn.Linear(2, 2))\nnet(torch.ones(2, 2))"
    files = as_files({"train.py": script, "ddp_support.py": f"{EARLIER}# mine\n".encode()})
    result = engine.rewrite(files, Options())
    assert not result.changes
    assert "another release" in str(result.problems)


def test_the_code_has_unique_names_and_parses_as_python_3_8():
    names = [name for definition in library()[0] for name in definition.names]
    assert len(names) == len(set(names))
    scope = {}
    exec(compile(ast.parse(bundle(names), feature_version=(3, 8)), "ddp_support.py", "exec"), scope)
    assert scope.keys() >= set(names)


def test_a_repository_that_an_earlier_release_converted_is_left_alone_until_its_file_is_moved_away():
    script = """import signal, torch
import ddp_support as ddp
ddp.setup()
net = ddp.parallelize(torch.nn.Linear(2, 2).to("cuda:0"))
signal.signal(signal.SIGTERM, save)
net.module.bias.register_hook(clip)
"""
    earlier = f"{EARLIER}\n\ndef setup(): ...\n\n\ndef parallelize(module): ...\n"
    assert not engine.rewrite(as_files({"train.py": script, "ddp_support.py": earlier}), Options()).steps
    upgraded = rewritten({"train.py": script})
    assert b'ddp.DataParallel(torch.nn.Linear(2, 2).to(ddp.own_device("cuda:0")))' in upgraded["train.py"]
    again = rewritten({"train.py": upgraded["train.py"]})
    assert again["train.py"] == upgraded["train.py"] and b"class DataParallel(" in again["ddp_support.py"]


def test_the_file_is_formatted_and_has_no_unused_or_undefined_name():
    text = bundle(all_names())
    assert "# --- Setup" in text and "# ---" not in bundle(["first_item"])
    assert not any(getattr(node, "annotation", None) for node in ast.walk(ast.parse(text)))
    for command in (["format", "--diff"], ["check", "--select=F,E"]):
        options = ["--isolated", "--line-length=110", "--target-version=py38", "-"]
        ruff = [sys.executable, "-m", "ruff", *command, *options]
        done = subprocess.run(ruff, input=text, text=True, capture_output=True)
        assert done.returncode == 0, done.stdout

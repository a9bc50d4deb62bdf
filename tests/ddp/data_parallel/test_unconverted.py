"""Each DataParallel is converted, refused with a finding, or listed as out of scope."""

import json

import pytest

from codemods import engine
from codemods.options import Options
from tests.helpers import as_files, findings, rewritten

SCRIPT = "import torch\nnet = torch.nn.DataParallel(net)\nnet(x).backward()\n"
NOTEBOOK = json.dumps({"cells": [{"cell_type": "code", "source": [SCRIPT], "outputs": []}], "nbformat": 4})


@pytest.mark.parametrize(
    ("path", "content", "reason"),
    [
        ("tour.ipynb", NOTEBOOK, "a notebook"),
        ("tests/test_net.py", SCRIPT, "a test"),
        ("spare.py", "import torch\ndef wrap(net): return torch.nn.DataParallel(net)", "no script runs"),
        ("kept.py", SCRIPT.replace("(net)", "(net)  # migrate-ddp: ignore"), "the ignore comment"),
        ("vendor.py", SCRIPT, "excluded"),
    ],
)
def test_what_is_left_on_purpose_is_a_note(path, content, reason):
    files = as_files({"train.py": SCRIPT, path: content})
    result = engine.rewrite(files, Options(only=frozenset(files) - {"vendor.py"}))
    assert (result.training_scripts, result.remaining) == (("train.py",), ())
    assert [(note.path, reason in note.message) for note in result.notes] == [(path, True)]


@pytest.mark.parametrize(
    "line",
    ["fit(net, wrap=nn.DataParallel)", "WRAPS = {'dp': nn.DataParallel}", "getattr(nn, 'DataParallel')(net)"],
)
def test_a_wrap_that_cannot_be_followed_is_a_finding(line):
    assert [
        "cannot be followed" in it.message for it in findings(f"from torch import nn\n{line}", "ddp")
    ] == [True]


def test_a_test_for_the_wrapper_is_no_wrap():
    source = "from torch.nn import DataParallel as DP\nKINDS = (DP,)\ndef f(m: DP): isinstance(m, DP)"
    analysis = engine.check(as_files(source), Options())
    assert (analysis.findings, analysis.notes) == ((), ())


def test_a_script_whose_wrap_is_in_an_excluded_file_is_named():
    files = {
        "train.py": "import vendor\nvendor.wrap(net)",
        "vendor.py": "import torch\ndef wrap(n): torch.nn.DataParallel(n)",
    }
    [finding] = findings(files, "ddp", only=frozenset(["train.py"]))
    assert "wraps its model in vendor.py" in finding.message


def test_a_stray_import_of_unittest_makes_no_test_of_a_script():
    assert b"ddp.setup()" in rewritten({"train.py": "from unittest import result\n" + SCRIPT})["train.py"]


def test_a_script_that_only_evaluates_is_no_training_script():
    result = engine.rewrite(as_files({"score.py": SCRIPT.replace(".backward()", "")}), Options())
    assert (result.entry_points, result.training_scripts) == (("score.py",), ())


def test_whoever_trains_with_the_scripts_own_ddp_can_say_so_on_the_wrap():
    script = SCRIPT + "if rank != -1:\n    torch.distributed.init_process_group('nccl')"
    assert "(train.py:2)" in findings({"train.py": script}, "ddp")[0].message
    assert not findings({"train.py": script.replace("(net)", "(net)  # migrate-ddp: ignore")}, "ddp")


HOOKED = """
import torch
seen = []

class Net(torch.nn.Module):
    def __init__(self, modules=None):
        super().__init__()
        self.taps = modules
        {constructor}

    def watch(self, layer):
        layer.register_forward_hook(lambda layer, inputs, output: seen.append(output))

net = torch.nn.DataParallel(Net())
{script}
print(net(x).backward(), seen)
"""


@pytest.mark.parametrize(
    ("constructor", "script", "is_refused"),
    [
        ("pass", "", False),
        ("if modules is not None: self.watch(self)", "", False),
        ("if self.taps: self.watch(self)", "", False),
        ("for it in modules or (): self.watch(it)", "", False),
        ("if not modules: return\n        self.watch(self)", "Net(None)", False),
        ("self.watch(self)", "", True),
        ("if modules is None: self.watch(self)", "", True),
        ("if modules is not None: self.watch(self)", "Net(['a'])", True),
        ("if modules is not None: self.watch(self)", "Net(**config)", True),
        ("if modules is not None: self.watch(self)", "build(Net, config)", True),
        ("if modules is not None: self.watch(self)", "globals()[name](config)", True),
        ("modules = modules or ['a']\n        if modules: self.watch(self)", "", True),
        ("if self.on: self.watch(self)\n    on = True\n    def off(self): self.on = False", "", True),
        ("pass", "getattr(net.module, mode)(net.module)", True),
        ("pass", "net.module.apply(net.module.watch)", True),
    ],
)
def test_only_a_hook_that_can_run_keeps_a_script_from_being_converted(constructor, script, is_refused):
    found = findings({"train.py": HOOKED.format(constructor=constructor, script=script)}, "ddp")
    assert [finding.fix for finding in found] == [None if is_refused else "safe"]


def test_the_projects_own_setup_is_not_taken_for_ours():
    spare = "import torch\ndef setup():\n    torch.distributed.init_process_group()\ndef seed(): ..."
    files = rewritten({"train.py": "from spare import seed\n" + SCRIPT, "spare.py": spare})
    assert (b"ddp.setup()" in files["train.py"], findings(files, "ddp")) == (True, ())

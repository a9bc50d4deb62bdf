"""Programs that work on one GPU, and that the usual fix would change. They must stay the same there."""

import json
import os
import subprocess
import sys
from inspect import cleandoc

import pytest

from migrate_ddp.injected.virtual_gpu import environment
from tests.helpers import findings, rewritten, write

HEADER = "import torch\nfrom torch import nn\n\n"
RUNNER = """
import json, runpy, sys, torch

def outcome(path):
    torch.manual_seed(0)
    sys.path.insert(0, path.rpartition("/")[0])
    sys.modules.pop("ddp_support", None)
    program = runpy.run_path(path)
    model, result, x = program["model"], repr(program["result"]), torch.ones(4, 2).cuda()
    try:
        torch.nn.DataParallel(model.cuda())(program.get("batch", x))
    except (RuntimeError, AssertionError) as error:
        return result, str(error)
    return result, ""

print(json.dumps({path: outcome(path) for path in sys.argv[1:]}))
"""
SCALE = """
class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = {gain}

    def forward(self, x):
        return {forward}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.Sequential(Scale())

    def forward(self, x):
        return self.parts(x)

x = torch.ones(4, 2)
"""


def scale(use, gain="torch.tensor([1.001, 2.003])", forward="x * self.gain"):
    return HEADER + SCALE.format(gain=gain, forward=forward) + use + "\n"


def program(text):
    return HEADER + cleandoc(text) + "\n"


PROGRAMS = {
    "cast to half": scale("model = Net().half()\nresult = model(x).tolist()"),
    "cast through a registry": scale(
        "model = globals()['Net']()\nmodel.bfloat16()\nresult = model(x).tolist()"
    ),
    "complex": scale(
        "model = Net().to('cpu', torch.float32)\nresult = model(x).tolist()",
        gain="torch.polar(torch.ones(2), torch.ones(2))",
    ),
    "a list that is cast": scale(
        "model = nn.Sequential(Net()).half()\nresult = model(x).tolist()",
        gain="[torch.tensor([1.001, 2.003]), torch.ones(2)]",
        forward="sum(x * gain for gain in self.gain) + x * self.gain[0]",
    ),
    "moving average": scale(
        "model, average = Net(), Net()\n"
        "for old, new in zip(average.buffers(), model.buffers()):\n    old.lerp_(new, 0.5)\n"
        "result = average(x).tolist()",
        gain="torch.rand(2)",
    ),
    "scripted": scale(
        "model = Net()\nscripted = torch.jit.script(model)\n"
        "result = scripted(x).tolist(), list(scripted.state_dict())"
    ),
    "scripted with a stored device": scale(
        "model = Net()\nresult = torch.jit.script(model)(x).tolist()",
        gain="torch.device('cuda:0' if torch.cuda.device_count() > 8 else 'cpu')",
        forward="x * torch.ones(2).to(self.gain)",
    ),
    "looked up on the CPU": scale(
        "model = Net().cuda()\nresult = model(torch.tensor([1, 0])).tolist()\n"
        "batch = torch.tensor([1, 0]).cuda()",
        forward="self.gain.gather(0, x.long()).cuda()",
    ),
    "only returned": scale(
        "model = Net().cuda()\nresult = model(x.cuda())[1].numpy().tolist()", forward="x, self.gain"
    ),
    "read by NumPy": scale("model = Scale().cuda()\nresult = model.gain.numpy().tolist()"),
    "set to a number from outside": scale(
        "model, other = Net(), Net()\nfor layer in eval('other.parts'):\n    layer.gain = 0.5\n"
        "result = other(x).tolist()"
    ),
    "forward replaced on some instances": program(
        """
        class Dense(nn.Linear):
            def __init__(self, rounds):
                super().__init__(2, 2)
                if rounds:
                    self.forward = self.rounded

            def rounded(self, x):
                return x @ self.weight.round()

        model = nn.Sequential(Dense(True), Dense(False))
        result = model(torch.ones(4, 2)).tolist()
        """
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    paths = {}
    for name, source in PROGRAMS.items():
        versions = source.encode(), rewritten(source.encode(), "replication")
        paths[name] = [str(write(tmp_path_factory.mktemp("program"), v) / "model.py") for v in versions]
    command = [sys.executable, "-c", RUNNER, *(path for pair in paths.values() for path in pair)]
    result = subprocess.run(command, env=environment(2, os.environ), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    return {name: [found[path] for path in pair] for name, pair in paths.items()}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_device_is_unchanged_and_two_work(outcomes, name):
    (old_result, old_error), (result, error) = outcomes[name]
    assert result == old_result
    assert old_error and not error


@pytest.mark.parametrize(
    "use",
    [
        "model = Net().double()",
        "model = Net().to('cuda')",
        "model = Net()(x.half())",
        "other = nn.Linear(2, 2).half()",
        "for buffer in Net().buffers():\n    print(buffer.shape)",
    ],
)
def test_other_uses_leave_the_buffer(use):
    assert b"register_buffer" in rewritten(scale(use).encode())["model.py"]


@pytest.mark.parametrize(
    ("gain", "forward"),
    [
        ("[torch.ones(2)]", "x * torch.stack(self.gain)"),
        ("torch.ones(2)", "self.gain.view(1, -1).add_(x)"),
        ("torch.ones(2)", "torch.add(x, 1, out=self.gain)"),
        ("torch.ones(2)", "x * nn.init.normal_(self.gain)"),
        ("torch.ones(2)", "nn.functional.batch_norm(x, self.gain, self.gain, training=True)"),
        ("torch.ones(2)", "accumulate(self.gain, x)"),
    ],
)
def test_a_risky_buffer_that_cannot_be_moved_is_unsafe(gain, forward):
    source = scale("model = Net().half()\ndef accumulate(total, x):\n    total += x", gain, forward)
    assert [finding.fix for finding in findings(source.encode())] == ["unsafe"]


def test_a_buffer_of_the_base_class_is_left():
    source = """
        class Weighted(nn.{}):
            def __init__(self):
                super().__init__()
                self.weight = torch.ones(2)

            def forward(self, x, y):
                return super().forward(x * self.weight, y)
        """
    assert not findings(program(source.format("CrossEntropyLoss")).encode())
    assert findings(program(source.format("MSELoss")).encode())


@pytest.mark.parametrize(
    ("loop", "safety"),
    [("k in (0.5, 2.0)", "unsafe"), ("k in range(2)", "safe"), ("k, _ in enumerate([0.5])", "safe")],
)
def test_a_name_with_a_dot_is_no_buffer_name(loop, safety):
    source = f"""
        class Bank(nn.Module):
            def __init__(self):
                super().__init__()
                for {loop}:
                    setattr(self, f"gain_{{k}}", torch.ones(2))

            def forward(self, x, k):
                return x * getattr(self, f"gain_{{k}}")
        """
    assert [finding.fix for finding in findings(program(source).encode())] == [safety]

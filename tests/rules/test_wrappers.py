"""With the fixes, a wrapped model gives what the bare one gave."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from migrate_ddp.injected.virtual_gpu import environment
from tests.helpers import findings, rewritten, write

SAMPLE = Path(__file__).parent / "samples" / "wrappers.py"
CHECKS = re.findall(r"def (check_\w+)", SAMPLE.read_text())
COMPARE = """
import json, runpy, sys, torch

def result(path, name, parallel):
    torch.manual_seed(0)
    try:
        return runpy.run_path(path)[name](parallel, torch.randn(6, 4).cuda())
    except Exception:
        return None

def agree(first, second):
    return second is not None and first.shape == second.shape and torch.allclose(first, second, atol=1e-5)

before, after, *names = sys.argv[1:]
runs = (before, True), (after, True), (after, False)
print(json.dumps({n: [agree(result(before, n, False), result(p, n, w)) for p, w in runs] for n in names}))
"""


@pytest.fixture(scope="module")
def agreements(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("wrappers"), rewritten(SAMPLE.read_bytes(), "replication"))
    command = [sys.executable, "-c", COMPARE, SAMPLE, "model.py", *CHECKS]
    return json.loads(subprocess.check_output(command, cwd=folder, env=environment(2, os.environ)))


@pytest.mark.parametrize("check", CHECKS)
def test_wrapped_differs_before_and_agrees_after(agreements, check):
    assert agreements[check] == [False, True, True]


def test_nothing_is_left():
    assert not findings(rewritten(SAMPLE.read_bytes(), "replication"), "replication")


WRAPPED = """
import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4))
if torch.cuda.device_count() > 1:
    model = nn.DataParallel(model)
"""


@pytest.mark.parametrize(
    "code",
    [
        "model.train(); model.register_forward_hook(print); list(model.parameters())",
        "first = model.module[0] if isinstance(model, nn.DataParallel) else model[0]",
        "bare = model.module if torch.cuda.device_count() > 1 else model\nbare[0]",
        "getattr(model, 'module', model)[0]",
        "if hasattr(model, 'module'):\n    model = model.module\nmodel[0]",
        "def inner(m):\n    if isinstance(m, nn.DataParallel):\n        return m.module\n"
        "    return m\ninner(model)[0]",
        "model.best = 0\nprint(model.best)",
        "if hasattr(model, 'scale'):\n    print(model.scale)",
        "decayed = [p for name, p in model.named_parameters() if 'bias' not in name]",
        "prefix = 'module.0' if torch.cuda.device_count() > 1 else '0'\n"
        "head = [p for name, p in model.named_parameters() if name.startswith(prefix)]",
        "def biases(m):\n"
        "    own = [p for name, p in m.named_parameters(recurse=False) if name == 'bias']\n"
        "    return own + [p for child in m.children() for p in biases(child)]\n"
        "biases(model)",
        "def reset(m):\n    for child in m.children():\n        if hasattr(child, 'weight'):\n"
        "            child.weight.data.zero_()\n        reset(child)\nreset(model)",
        "torch.save(model.state_dict(), 'a.pt')\nmodel.load_state_dict(torch.load('a.pt'))",
        "torch.save(model.state_dict(), 'a.pt')\nstate = {k[7:]: v for k, v in torch.load('a.pt').items()}\n"
        "nn.Sequential().load_state_dict(state)",
    ],
)
def test_look_alikes(code):
    assert not findings((WRAPPED + code).encode(), "replication")


def test_a_walk_that_never_found_layers_changes_results():
    source = """
        from torch import nn

        model = nn.DataParallel(nn.Sequential(nn.Linear(4, 4)))
        frozen = [layer for layer in model.children() if isinstance(layer, nn.Linear)]
    """
    assert [finding.fix for finding in findings(source, "wrapper-traversal")] == ["unsafe"]


@pytest.mark.parametrize(
    ("guard", "safety"),
    [
        ("torch.cuda.is_available()", "unsafe"),
        ("len(args.gpus) > 0", "unsafe"),
        ("args.cuda or torch.cuda.device_count() > 1", "unsafe"),
        ("args.cuda and torch.cuda.device_count() > 1", "safe"),
        ("2 <= len(args.gpus)", "safe"),
        ("several", "safe"),
        ("args.multi_gpu", "safe"),
    ],
)
def test_a_walk_changes_results_if_one_gpu_is_wrapped_too(guard, safety):
    source = "several = args.gpus > 1" + WRAPPED.replace("torch.cuda.device_count() > 1", guard)
    source += "head = [p for name, p in model.named_parameters() if name.startswith('0.')]"
    assert [finding.fix for finding in findings(source.encode(), "wrapper-traversal")] == [safety]


@pytest.mark.parametrize(
    ("use", "safety"),
    [
        ("p.data -= start[name]", "unsafe"),
        ("p.data -= start.get(name)", "unsafe"),
        ("p.requires_grad = name in start", "unsafe"),
        ("chosen.append((name, p))", "unsafe"),
        ("print(f'{name} is frozen')", "safe"),
        ("p.requires_grad = 'bias' in name", "safe"),
    ],
)
def test_names_that_outlive_the_walk(use, safety):
    walk = f"for name, p in model.named_parameters():\n    if not name.startswith('0.'):\n        {use}"
    assert [finding.fix for finding in findings((WRAPPED + walk).encode(), "wrapper-traversal")] == [safety]


@pytest.mark.parametrize(("saved", "safety"), [("model.module", "safe"), ("model", "unsafe")])
def test_an_unfit_class_is_read_from_installed_packages(tmp_path, saved, safety):
    write(
        tmp_path,
        {"balancing/__init__.py": "from .core import Balanced", "balancing/core.py": SAMPLE.read_bytes()},
    )
    source = f"""
        import torch
        from balancing import Balanced

        def train(backbone, x):
            model = torch.nn.DataParallel(Balanced(3, backbone)).cuda()
            model.module.backward(model(x).sum())
            return {saved}.state_dict()
    """
    assert not findings(source, "replication")
    assert [finding.fix for finding in findings(source, "replication", libraries=(tmp_path,))] == [safety]
    after = rewritten(source, "replication", libraries=(tmp_path,), unsafe_fixes=True)["model.py"].decode()
    assert "model = Balanced(3, torch.nn.DataParallel(backbone)).cuda()" in after
    assert ".module" not in after

"""Missing data sets and weights are replaced by random ones that no seed of the program changes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.app.helpers import report_of, with_branch

PYTHON = os.environ.get("PYTHON_WITH_TORCHVISION", sys.executable)
_LIST = "import importlib.util as u; print(*filter(u.find_spec, ['torchvision', 'timm', 'transformers']))"
PROGRAM = (Path(__file__).parent / "programs" / "stand_ins.py").read_text()
EVALUATES = "\nmodels['torchvision'].eval().cuda()(torch.ones(1, 3, 32, 32).cuda())\n"


def test_only_what_is_missing_is_replaced_and_the_verdict_says_so(project):
    libraries = subprocess.check_output([PYTHON, "-c", _LIST], text=True).split()
    if "torchvision" not in libraries:
        pytest.skip("needs torchvision here, or in the interpreter that PYTHON_WITH_TORCHVISION names")
    before, after = (PROGRAM.replace('int(os.environ["SEED"])', seed) + EVALUATES for seed in "12")
    with_branch(project, {"train.py": before}, {"train.py": after})
    _, report = report_of("verify", project, "--python", PYTHON, "--run", " ".join(["train.py", *libraries]))
    training, evidence = report["verification"]["training"], report["verification"]["evidence"][0]
    assert evidence["summary"].startswith("On stand-ins"), evidence
    assert training["differences"] == []
    assert training["stand_ins"][:6] == [
        "random images for CIFAR-10",
        "random images for MNIST",
        "random images for SVHN('data')",
        "random images for ImageFolder('absent/train')",
        "random images in photos/train",
        "random images in pairs/input",
    ]
    logs = (next(Path(report["folder"]).glob(f"training-*-{side}.log")) for side in ("before", "after"))
    printed, again = (re.findall(r"(?m)^[a-z]+ -?\d.*", log.read_text()) for log in logs)
    assert printed == again
    assert [line.rpartition(" ")[0] for line in printed[:7]] == [
        "cifar 10000 [3, 32, 32]",
        "mnist 10000 [1, 28, 28]",
        "svhn 516 [3, 32, 32]",
        "subclass 516 [3, 256, 256]",
        "own 24 [3, 256, 256]",
        "below 24 [3, 256, 256]",
        "real 1 [3, 5, 5]",
    ]

"""Where the sample programs are, and what a run of one has printed and written."""

import json
import os
from pathlib import Path

import torch

HERE = Path(__file__).parent
PATH = os.pathsep.join([str(HERE.parents[1]), str(HERE / "installed")])


def results(folder):
    errors = "".join(path.read_text() for path in sorted(folder.glob("stderr*")))
    assert not any(json.loads((folder / "codes.json").read_text())), errors
    found = {"stdout": "".join(path.read_text() for path in sorted(folder.glob("stdout*")))}
    for path in filter(Path.is_file, (folder / "out").rglob("*")):
        content = torch.load(path, "cpu") if path.suffix == ".pt" else path.read_bytes()
        found[path.relative_to(folder).as_posix()] = content
    return found

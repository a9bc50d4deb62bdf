"""Runs each program whose path it reads, and answers with its error, or an empty line. torch starts once."""

import contextlib
import io
import os
import runpy
import sys
from pathlib import Path

import torch

for line in sys.stdin:
    path, error = Path(line.rstrip("\n")), ""
    sys.modules.pop("ddp_support", None)
    sys.path.insert(0, str(path.parent))
    os.chdir(path.parent)
    torch.manual_seed(0)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            runpy.run_path(str(path), run_name="__main__")
    except Exception as failure:
        error = " ".join(f"{type(failure).__name__}: {failure}".split())
    del sys.path[0]
    print(error, flush=True)

"""What the user's interpreter offers: torch, pytest and real GPUs."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from migrate_ddp.interpreter import Interpreter

# Only a build with GPU support is imported, because importing torch takes seconds.
_PROBE = """
import importlib.util, json, os, runpy
found = {"has_pytest": importlib.util.find_spec("pytest") is not None}
spec = importlib.util.find_spec("torch")
if spec and spec.submodule_search_locations and spec.origin:
    build = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))
    found["torch"] = build["__version__"]
    if build.get("cuda") or build.get("hip"):
        import torch
        found["real_gpus"] = torch.cuda.device_count() if torch.cuda.is_available() else 0
print()
print(json.dumps(found))
"""
_PROBE_SECONDS = 300


@dataclass(frozen=True)
class Equipment:
    has_pytest: bool = False
    torch: str = ""
    real_gpus: int = 0
    error: str = ""


def probe(interpreter: Interpreter, empty_folder: Path) -> Equipment:
    try:
        answer = subprocess.run(
            [interpreter.executable, "-B", "-c", _PROBE],
            cwd=empty_folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Equipment(error=f"no answer in {_PROBE_SECONDS} s")
    if answer.returncode:
        return Equipment(error=answer.stderr.strip().rpartition("\n")[2] or f"exit code {answer.returncode}")
    return Equipment(**json.loads(answer.stdout.splitlines()[-1]))

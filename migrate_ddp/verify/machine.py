"""What the user's interpreter offers, where the runs take place: torch, pytest and real GPUs."""

import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from migrate_ddp.interpreter import Interpreter
from migrate_ddp.verify import process

READ_ONLY_SCRIPT = Path(__file__).with_name("startup") / "migrate_ddp_watch" / "readonly.py"

# Only a build with GPU support is imported, because importing torch takes seconds.
_PROBE = """
import importlib.util, json, os, runpy, subprocess, sys
found = {"has_pytest": importlib.util.find_spec("pytest") is not None}
trial = [sys.executable, "-I", "-S", sys.argv[1], os.getcwd(), os.getcwd(), "--", "/bin/sh", "-c", ":"]
found["can_mount"] = sys.platform == "linux" and not subprocess.call(trial, stderr=subprocess.DEVNULL)
spec = importlib.util.find_spec("torch")
if spec and spec.submodule_search_locations and spec.origin:
    build = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))
    found["torch"] = build["__version__"]
    if build.get("cuda") or build.get("hip"):
        import torch
        found["real_gpus"] = torch.cuda.device_count() if torch.cuda.is_available() else 0
with open("equipment.json", "w") as file:
    json.dump(found, file)
"""
_PROBE_SECONDS = 300


@dataclass(frozen=True)
class Equipment:
    has_pytest: bool = False
    torch: str = ""
    real_gpus: int = 0
    can_mount: bool = False
    """Whether the kernel can make the user's files read-only for a run."""
    error: str = ""


def probe(interpreter: Interpreter, folder: Path, launcher: str = "") -> Equipment:
    command = shlex.join([str(interpreter.executable), "-B", "-c", _PROBE, str(READ_ONLY_SCRIPT)])
    script = process.Script(folder / "equipment.sh", launcher)
    script.write([f"cd {shlex.quote(str(folder))} || exit", command])
    exit = script.run(os.environ, folder / "equipment.log", _PROBE_SECONDS)
    if (answer := folder / "equipment.json").exists():
        return Equipment(**json.loads(answer.read_bytes()))
    detail = exit.last_line or f"exit code {exit.status}"
    if not script.started.exists():
        return Equipment(
            error=f"The launcher did not run its command ({detail}). It must wait for the command to end, "
            "and the node must see the repository and migrate-ddp at the same paths."
        )
    detail = f"no answer in {_PROBE_SECONDS} s" if exit.status is None else detail
    return Equipment(error=f"{interpreter.executable} cannot load torch: {detail}")

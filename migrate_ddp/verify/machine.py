"""Finds out what the machine for the runs offers: torch, pytest, real GPUs, and a way to confine a run."""

import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from migrate_ddp.project.interpreter import Interpreter
from migrate_ddp.verify import process
from migrate_ddp.verify.protection import METHODS, Method, confined

# Only a build with GPU support is imported, because importing torch takes seconds.
_PROBE = """
import importlib.util, json, os, runpy, subprocess, sys
found = {"has_pytest": importlib.util.find_spec("pytest") is not None}
failures = [] if sys.platform == "linux" else ["this is not Linux"]
for method, trial in [] if failures else json.loads(sys.argv[1]):
    done = subprocess.run(trial, capture_output=True, text=True)
    if done.returncode == 0 and not os.path.getsize("outside"):
        found.update(protection=method, has_layer=sys.argv[2] in json.loads(done.stdout or "[]"))
        break
    failures.append(done.stderr.strip().rpartition("\\n")[2] or method + ": it has no effect")
    open("outside", "w").close()
else:
    found["why_unprotected"] = "; ".join(failures)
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
# A method of protection works if a write inside the run's folder succeeds, and one outside has no effect.
_TRIAL = ["/bin/sh", "-c", "(echo spoilt > outside) 2> /dev/null; echo fine > trial/inside"]
_ONE_TASK = '[ "${SLURM_STEP_NUM_TASKS:-1}" = 1 ] || exec touch several-tasks'
_PROBE_SECONDS = 300


@dataclass(frozen=True)
class Equipment:
    has_pytest: bool = False
    torch: str = ""
    real_gpus: int = 0
    protection: Method | None = None
    why_unprotected: str = ""
    has_layer: bool = False
    """Whether writes to the checkout go to an overlay, where they can be read after the run."""
    error: str = ""


def probe(
    interpreter: Interpreter, folder: Path, launcher: str = "", checkout: Path | None = None
) -> Equipment:
    """Runs a script through the launcher to inspect the machine. Tests protection if given a `checkout`."""
    python, own = interpreter.executable, folder / "trial"
    (folder / "outside").touch()
    trials = [
        (method, [*confined(python, method, own, [checkout], network=False, report=True), *_TRIAL])
        for method in METHODS
        if checkout
    ]
    command = shlex.join([str(python), "-B", "-c", _PROBE, json.dumps(trials), str(checkout)])
    script = process.Script(folder / "equipment.sh", launcher)
    script.write([f"cd {shlex.quote(str(folder))} || exit", _ONE_TASK, command])
    exit = script.run(os.environ, folder / "equipment.log", _PROBE_SECONDS)
    if process.is_listed(folder / "several-tasks"):
        return Equipment(error="The launcher starts several tasks for one run. Give it --nodes 1 --ntasks 1.")
    if process.is_listed(answer := folder / "equipment.json"):
        return Equipment(**json.loads(answer.read_bytes()))
    detail = exit.last_line or f"exit code {exit.status}"
    if not script.started.exists():
        return Equipment(
            error=f"The launcher did not run its command ({detail}). It must wait for the command to end, "
            "and the node must see the repository and migrate-ddp at the same paths."
        )
    detail = f"no answer in {_PROBE_SECONDS} s" if exit.status is None else detail
    return Equipment(error=f"{python} cannot load torch: {detail}")

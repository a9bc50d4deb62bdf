"""The user's Python: which one it is, and where its packages are."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from migrate_ddp.errors import Refusal

# Run with -I -S, so that no .pth file or sitecustomize executes. That also hides a virtual environment
# from `site`, so its configuration is read here.
_LIST_LIBRARIES = """
import os, site, sys
prefix = os.path.dirname(os.path.dirname(sys.executable))
config = os.path.join(prefix, "pyvenv.cfg")
folders = site.getsitepackages([prefix]) if os.path.exists(config) else []
if folders:
    folders.append(os.path.join(prefix, "lib", "python%d.%d" % sys.version_info[:2], "site-packages"))
if not folders or b"include-system-site-packages = true" in open(config, "rb").read():
    folders += [site.getusersitepackages()] + site.getsitepackages([sys.base_prefix])
sys.stdout.buffer.write(b"\\0".join(map(os.fsencode, ["python"] + folders)))
"""


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    libraries: tuple[Path, ...]


def choose(python: str | None) -> Interpreter:
    """Returns `python` if given, else the active venv's or conda's interpreter, else this one."""
    executable = _named(python) if python else _active() or sys.executable
    command = [executable, "-I", "-S", "-c", _LIST_LIBRARIES]
    answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    greeting, *folders = os.fsdecode(answer.stdout).split("\0")
    if greeting != "python":
        raise Refusal(f"{executable} is not a Python 3 interpreter")
    libraries = dict.fromkeys(Path(folder) for folder in folders if os.path.isdir(folder))
    # Not resolved: a virtual environment's python is a link that must be started by its own name.
    return Interpreter(Path(os.path.abspath(executable)), tuple(libraries))


def _named(python: str) -> str:
    if found := _in_environment(python) or shutil.which(python):
        return found
    raise Refusal(f"--python {python}: no such interpreter or environment")


def _active() -> str | None:
    prefix = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    return _in_environment(prefix) if prefix else None


def _in_environment(prefix: str) -> str | None:
    return shutil.which("python", path=os.path.join(prefix, "bin"))

"""The bundled example."""

import shutil
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from migrate_ddp.errors import Refusal
from migrate_ddp.git.repository import Repository, initialise
from migrate_ddp.project.interpreter import Interpreter
from migrate_ddp.results import Report
from migrate_ddp.verify import machine

INTRODUCTION = """\
The example is a small few-shot learner that works on one GPU and fails on two. It keeps filters in a
list, caches its parameters for the inner loop, reads .data[0], and trains with nn.DataParallel."""

# A wheel installs the example beside this package; a checkout has it in corpus/.
_PLACES = [Path(__file__).parents[2] / folder / "migrate_ddp_demo" for folder in ("", "corpus")]


def require_torch(interpreter: Interpreter) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if not machine.probe(interpreter, Path(folder)).torch:
            raise Refusal(
                f"the demo needs torch. Install it with: {interpreter.executable} -m pip install torch"
            )


def create(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise Refusal(f"{folder} is not empty")
    source = next(place for place in _PLACES if place.is_dir())
    for file in source.rglob("*.py"):
        target = folder / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    initialise(folder, "Add the example")


def show_diff(repository: Repository, report: Report) -> None:
    """The changes to the example's own files; the support file that was added is long."""
    console = Console()
    colour = "always" if console.is_terminal else "never"
    options = ("--patch", "--unified=1", "--diff-filter=M", f"--color={colour}")
    patch = repository.git("diff-tree", *options, report.base, report.commit or report.base)
    console.print(Text.from_ansi(f"\n{patch}"), soft_wrap=True)

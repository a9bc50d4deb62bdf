"""The bundled example."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from migrate_ddp.errors import Refusal
from migrate_ddp.git.repository import Repository, initialise
from migrate_ddp.project.interpreter import Interpreter
from migrate_ddp.report import outline, terminal
from migrate_ddp.report.outline import Entry, Section
from migrate_ddp.results import Report
from migrate_ddp.verify import machine

INTRODUCTION = "The example, a few-shot learner, works on one GPU and fails under nn.DataParallel."
SCRIPT = "train.py"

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


def show(repository: Repository, report: Report) -> None:
    """One screen: the verdict, the commits, and the script's new lines. The stored report has the rest."""
    console, verification = Console(), report.verification
    if verification.verdict != "passed" or report.needs_a_hand:
        terminal.show(report, console)
        return
    lead = outline.lead(report)
    checks = [Entry(f"{it.name.capitalize()}: {it.summary}") for it in verification.evidence[1:3]]
    if verification.machine and verification.machine.protection is None:
        checks.append(Entry(outline.protection(verification.machine)))
    commits = (Entry(it.title, it.commit[:7]) for it in report.changes)
    patch = repository.git("diff-tree", "--patch", report.base, report.commit or report.base, "--", SCRIPT)
    added = (line[1:].strip() for line in patch.splitlines() if line.startswith("+") and "ddp." in line)
    sections = [
        replace(lead, entries=(lead.entries[0], *checks, *lead.entries[1:])),
        Section(f"Branch {report.branch}", tuple(commits)),
        Section(
            f"New in {SCRIPT}, for {report.launch_commands[0]}",
            tuple(Entry(it, "+", tone="good") for it in added),
        ),
    ]
    terminal.show_sections(sections, console)

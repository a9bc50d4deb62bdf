"""The report as JSON, and on disk."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

from migrate_ddp.report import markdown
from migrate_ddp.report.model import Report

VERSION = 1
"""Raised when a field is removed or changes its meaning. New fields do not raise it."""


def as_json(report: Report) -> str:
    head = {"version": VERSION, "verdict": report.verification.verdict, "needs_a_hand": report.needs_a_hand}
    return json.dumps(head | asdict(report), indent=2) + "\n"


def save(report: Report, logs: Path) -> None:
    """Replace the stored report whole, so that no log of an earlier run is mistaken for one of this."""
    folder = Path(report.folder)
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(logs, folder)
    for name, text in (("report.json", as_json(report)), ("report.md", markdown.render(report))):
        (folder / name).write_text(text, encoding="utf-8", errors="replace")

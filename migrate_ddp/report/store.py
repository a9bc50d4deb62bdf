"""The report as JSON, and on disk."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

from migrate_ddp.report import html, markdown
from migrate_ddp.results import Report

VERSION = 1
"""Raised when a field is removed or changes its meaning. New fields do not raise it."""


def as_json(report: Report) -> str:
    head = {
        "version": VERSION,
        "verdict": report.verification.verdict,
        "next_command": report.next_command,
        "needs_a_hand": report.needs_a_hand,
    }
    return json.dumps(head | asdict(report), indent=2) + "\n"


def save(report: Report, logs: Path) -> None:
    """Replace the stored report whole, so that no log of an earlier run is mistaken for one of this."""
    folder = Path(report.folder)
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(logs, folder)
    (folder / "report.json").write_text(as_json(report), encoding="utf-8")
    for name, render in (("report.md", markdown.render), ("report.html", html.render)):
        (folder / name).write_text(render(report), encoding="utf-8", errors="replace")

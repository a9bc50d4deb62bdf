"""The forms of a stored report that people read."""

from pathlib import Path

from migrate_ddp.report import html, markdown
from migrate_ddp.report.model import Report


def write(report: Report) -> None:
    for name, render in (("report.md", markdown.render), ("report.html", html.render)):
        Path(report.folder, name).write_text(render(report), encoding="utf-8", errors="replace")

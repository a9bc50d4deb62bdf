"""The forms of a stored report that people read."""

from pathlib import Path

from migrate_ddp.report import markdown
from migrate_ddp.report.model import Report


def write(report: Report) -> None:
    Path(report.folder, "report.md").write_text(markdown.render(report), encoding="utf-8", errors="replace")

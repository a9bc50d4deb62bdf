"""The summary as JSON and as HTML."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from codemods.rules import RULES
from migrate_ddp.batch.results import TONES, Summary
from migrate_ddp.report import html

VERSION = 1
"""Raised when a field is removed or changes its meaning. New fields do not raise it."""


@dataclass(frozen=True)
class _RuleTotal:
    rule: str
    repositories: int
    fixed: int
    left: int


def as_json(summary: Summary) -> str:
    groups = {outcome: [result.name for result in results] for outcome, results in summary.groups.items()}
    return json.dumps({"version": VERSION, "groups": groups} | asdict(summary), indent=2) + "\n"


def write(summary: Summary, folder: Path) -> None:
    totals = [_total(rule, summary) for rule in RULES]
    page = html.page(
        "summary.html",
        summary=summary,
        tones=TONES | {"converted but not verified": "pending"},
        by_rule=sorted((it for it in totals if it.repositories), key=lambda it: -it.repositories),
    )
    (folder / "summary.json").write_text(as_json(summary))
    (folder / "summary.html").write_text(page, encoding="utf-8", errors="replace")


def _total(rule: str, summary: Summary) -> _RuleTotal:
    pairs = [(it.fixed.get(rule, 0), it.remaining.get(rule, 0)) for it in summary.repositories]
    return _RuleTotal(rule, sum(map(any, pairs)), sum(it[0] for it in pairs), sum(it[1] for it in pairs))

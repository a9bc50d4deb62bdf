"""The report in a terminal."""

import re
from collections.abc import Iterable
from itertools import groupby

from rich.console import Console
from rich.text import Text

from migrate_ddp.report.outline import Entry, Section, sections
from migrate_ddp.results import Report

COLOURS = {"good": "green", "doubtful": "yellow", "bad": "red", "plain": "cyan"}
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_MOST_OF_A_KIND = 20


def line(*parts: tuple[str, str]) -> Text:
    """Texts with their styles. None of them can send the terminal a command."""
    return Text("  ").join(Text(_CONTROL.sub(" ", text), style) for text, style in parts if text)


def show(report: Report, console: Console) -> None:
    show_sections(sections(report), console)


def show_sections(shown: Iterable[Section], console: Console) -> None:
    def say(*parts: tuple[str, str]) -> None:
        # The terminal wraps, so that commands and paths can be copied whole.
        console.print(line(*parts), soft_wrap=True)

    for section in shown:
        console.print()
        say((section.title, "bold" if section.tone == "plain" else f"bold {COLOURS[section.tone]}"))
        for _, kind in groupby(section.entries, lambda entry: entry.label):
            for entry in _shortened(list(kind)):
                say((f"  {entry.label}".rstrip(), COLOURS[entry.tone]), *_body(entry))
        for command in section.commands:
            say((f"    {command}", "bold"))


def _body(entry: Entry) -> list[tuple[str, str]]:
    return [(entry.subject, "bold"), (entry.text if entry.label else f"  {entry.text}", "")]


def _shortened(entries: list[Entry]) -> list[Entry]:
    if (more := len(entries) - _MOST_OF_A_KIND) <= 1:
        return entries
    return [*entries[:_MOST_OF_A_KIND], Entry(f"... and {more} more in the stored report")]

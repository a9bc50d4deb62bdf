"""The table of removed names, indexed for the rules."""

import re
from dataclasses import dataclass
from functools import cache

from codemods.analysis.inference.project import Project
from codemods.rules.legacy.libraries import releases
from codemods.rules.legacy.libraries.changes import Change

_KEY = re.compile(r"(.+?)(?:\(([^()]+)\))?")


@dataclass(frozen=True)
class Entry:
    release: str
    name: str
    arguments: str
    """The text in the parentheses of the table's key, such as `stream` or `range=`."""
    change: Change

    @property
    def removed_in(self) -> str:
        return self.release.partition(" until ")[0]

    def unsafe_reason(self, project: Project) -> str:
        """Why the fix is unsafe, as a clause that ends the finding's message. Empty if the fix is safe."""
        if self.change.advice:
            return f", which {self.change.advice}"
        return releases.unsafe_reason(project, self.release) if self.change.is_recent else ""


@cache
def _entries() -> list[Entry]:
    from codemods.rules.legacy.libraries.table import REMOVED

    found = []
    for release, changes in REMOVED.items():
        for key, change in changes.items():
            parts = _KEY.fullmatch(key)
            assert parts
            found.append(
                Entry(
                    release, parts[1], parts[2] or "", Change(change) if isinstance(change, str) else change
                )
            )
    return found


@cache
def by_name(of_keywords: bool) -> dict[str, list[Entry]]:
    """The table's entries by dotted name: those for removed keywords, or else all the others."""
    found: dict[str, list[Entry]] = {}
    for entry in _entries():
        if ("=" in entry.arguments) == of_keywords:
            found.setdefault(entry.name, []).append(entry)
    return found

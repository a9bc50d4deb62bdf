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
    """What stands in the brackets of the table's key."""
    change: Change

    @property
    def removed_in(self) -> str:
        return self.release.partition(" until ")[0]

    def doubt(self, project: Project) -> str:
        """Why the fix is unsafe, as the end of a sentence about it. Empty if it is safe."""
        if self.change.advice:
            return f", which {self.change.advice}"
        return releases.doubt(project, self.release) if self.change.is_recent else ""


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
    """The entries for keywords by their function, or else all the others by their name."""
    found: dict[str, list[Entry]] = {}
    for entry in _entries():
        if ("=" in entry.arguments) == of_keywords:
            found.setdefault(entry.name, []).append(entry)
    return found

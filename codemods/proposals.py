"""Fixes for a person to accept or decline, with keys that identify them from one run to the next."""

import difflib
import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from codemods.editing.edits import Fix
from codemods.results import Finding

_HEADER = re.compile(rb"(?:async\s+)?(?:def|class)\s+([^\s(:]+)")


@dataclass(frozen=True)
class Preview:
    """The files that a proposal changes. `before` lacks those that it adds."""

    before: dict[str, bytes]
    after: dict[str, bytes]


@dataclass(frozen=True)
class Proposal:
    """Fixes that are accepted or dropped together."""

    findings: tuple[Finding, ...]
    keys: frozenset[str]
    """One for each finding. A key stays the same while other lines change, move, or are fixed."""
    by_default: bool
    """Whether it is applied if nobody decides."""
    preview: Callable[[], Preview]

    @property
    def rule(self) -> str:
        return self.findings[0].rule

    @property
    def safe(self) -> bool:
        return all(finding.fix != "unsafe" for finding in self.findings)


Choose = Callable[[Proposal], bool]
"""Whether to apply a proposal. It is asked again in each round about those that it declined."""


class Keys:
    """Makes a finding's key from its rule, its file, the enclosing definitions and its original line.

    Line numbers play no part, so equal lines in one function share a key, and a decision.
    """

    def __init__(self, original: Mapping[str, bytes]) -> None:
        self._original = original
        self._read: dict[bytes, list[tuple[bytes, bytes]]] = {}

    def of(self, finding: Finding, content: bytes) -> str:
        lines = self._lines(content)
        scope, code = lines[min(finding.line, len(lines)) - 1] if lines else (b"", b"")
        written = set(self._lines(self._original.get(finding.path, b"")))
        if (scope, code) not in written:
            edited = [old for old_scope, old in written.difference(lines) if old_scope == scope]
            code = next(iter(difflib.get_close_matches(code, edited, n=1, cutoff=0.4)), code)
        digest = hashlib.sha256(scope + b"\n" + code).hexdigest()[:12]
        return f"{finding.rule} {finding.fix} {digest} {finding.path}"

    def _lines(self, content: bytes) -> list[tuple[bytes, bytes]]:
        if content not in self._read:
            self._read[content] = _scoped_lines(content)
        return self._read[content]


def _scoped_lines(content: bytes) -> list[tuple[bytes, bytes]]:
    """Each line without its indentation, after the names of the definitions that it stands in."""
    headers: list[tuple[int, bytes]] = []
    lines = []
    for line in content.splitlines():
        code = line.strip()
        if code and not code.startswith((b"#", b")")):
            indentation = len(line) - len(line.lstrip())
            headers = [header for header in headers if header[0] < indentation]
            if header := _HEADER.match(code):
                headers.append((indentation, header[1]))
        lines.append((b".".join(name for _, name in headers), code))
    return lines


def together(fixes: Mapping[Finding, Fix], keys: Mapping[Finding, str]) -> Iterable[list[Finding]]:
    """The findings in groups that share neither a fix nor a key with another group."""
    groups: dict[Fix | str, list[Finding]] = {}
    for finding in fixes:
        joined = sorted({finding, *groups.get(fixes[finding], ()), *groups.get(keys[finding], ())})
        for member in joined:
            groups[fixes[member]] = groups[keys[member]] = joined
    return sorted({group[0]: group for group in groups.values()}.values())

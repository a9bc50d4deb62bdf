"""The interface between a rule and the engine."""

import ast
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from inspect import cleandoc

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import Source
from codemods.editing.edits import Fix
from codemods.results import Group

_IGNORE = re.compile(r"#\s*migrate-ddp:\s*ignore(?:\[([^\]]*)\])?")
DEVICE_MISMATCH = (
    "RuntimeError: Expected all tensors to be on the same device, but found at least two devices, "
    "cuda:0 and cuda:1!"
)


@dataclass(frozen=True)
class Diagnosis:
    """A fault that a rule has found, at a node or at an offset in a file.

    Diagnoses that share one `Fix` object are fixed together or not at all.
    """

    place: ast.AST | tuple[Source, int]
    message: str
    fix: Fix | None = None
    is_note: bool = False
    """A note says what was left alone on purpose. It does not count as a finding."""


@dataclass(frozen=True)
class Example:
    """A file before the rule's fix and after it; `after` is empty when the rule only reports."""

    before: str
    after: str = ""
    path: str = "model.py"


@dataclass(frozen=True)
class Rule:
    name: str
    """The name of the rule's file, with `-` for `_`."""
    group: Group
    title: str
    """Imperative and short: the subject of the rule's commit."""
    finds: str
    """The code that the rule reports, and the look-alikes that it leaves alone."""
    why: str
    """What goes wrong without the fix: the body of the rule's commit."""
    error: str
    """The message that a user would search for; empty when the fault is silent."""
    remedy: str
    """What the fix does, when it is safe, and what to do when there is none."""
    example: Example
    find: Callable[[Project], Iterable[Diagnosis]]

    def is_silenced(self, line: str) -> bool:
        """Whether a line has a `# migrate-ddp: ignore` comment that covers this rule."""
        comment = _IGNORE.search(line)
        if comment is None:
            return False
        return comment[1] is None or bool(
            {self.name, self.group} & set(map(str.strip, comment[1].split(",")))
        )

    def page(self) -> str:
        """The rule's documentation, in Markdown."""
        language = "python" if self.example.path.endswith(".py") else "sh"
        sections = [f"# {self.name}", f"{self.title}. Group: `{self.group}`."]
        sections += ["## What it finds", cleandoc(self.finds), "## Why it matters", cleandoc(self.why)]
        if self.error:
            sections.append(f"```text\n{cleandoc(self.error)}\n```")
        sections += ["## Example", f"```{language}\n{cleandoc(self.example.before)}\n```"]
        if self.example.after:
            sections += ["becomes", f"```{language}\n{cleandoc(self.example.after)}\n```"]
        return "\n\n".join([*sections, "## The fix", cleandoc(self.remedy)]) + "\n"

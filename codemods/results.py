"""What the codemods hand back: plain data, with no syntax tree in it."""

from dataclasses import dataclass
from typing import Literal

Group = Literal["legacy", "replication", "ddp"]
Safety = Literal["safe", "unsafe"]


@dataclass(frozen=True, order=True)
class Finding:
    """One fault. `path` is relative to the project, with slashes; lines and columns count from 1."""

    path: str
    line: int
    column: int
    rule: str
    group: Group
    message: str
    fix: Safety | None


@dataclass(frozen=True, order=True)
class Problem:
    """Something the tool could not do, such as parsing a file. `line` is 0 when no line is to blame."""

    path: str
    line: int
    message: str


class Note(Problem):
    """Something that was left alone and needs no action: a wrap in a notebook, an unrelated broken file."""


@dataclass(frozen=True)
class Analysis:
    findings: tuple[Finding, ...]
    problems: tuple[Problem, ...]
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class RuleFixes:
    """What one rule fixed. Its findings point into the files as the previous rule left them."""

    rule: str
    fixed: tuple[Finding, ...]
    changes: dict[str, bytes]


@dataclass(frozen=True)
class Rewrite:
    """`remaining` and `notes` point into the files as the last step left them."""

    steps: tuple[RuleFixes, ...]
    remaining: tuple[Finding, ...]
    problems: tuple[Problem, ...]
    entry_points: tuple[str, ...]
    """The scripts that can be started with torchrun once the steps are applied."""
    withheld: tuple[RuleFixes, ...] = ()
    """The fixes that were not applied, by rule. Each is made against the files after the last step."""
    notes: tuple[Note, ...] = ()
    training_scripts: tuple[str, ...] = ()
    """The entry points that train a model."""
    not_sharded: tuple[Finding, ...] = ()
    """The training loops that `shard_new` left as they are, each with the reason."""

    @property
    def changes(self) -> dict[str, bytes]:
        """The final content of every file that was changed or added."""
        return {path: content for step in self.steps for path, content in step.changes.items()}

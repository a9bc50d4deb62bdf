"""The facts about a converted script that its launch commands depend on."""

import re
from dataclasses import dataclass
from functools import cached_property

from codemods.analysis.inference.project import Project
from codemods.rules.ddp.launching.requested_gpus import ScriptOptions
from codemods.rules.ddp.scripts.entry_points import EntryPoint


def user_signals(text: str) -> list[str]:
    return [f"SIG{name}" for name in ("USR1", "USR2") if name in text]


@dataclass(frozen=True, eq=False)
class Script:
    """A converted script. Its properties are cached, since a thousand commands may start it."""

    project: Project
    entry: EntryPoint

    @cached_property
    def options(self) -> ScriptOptions:
        return ScriptOptions(self.project, self.entry)

    @cached_property
    def _code(self) -> str:
        return "\n".join(module.text for module in self.entry.reach.modules)

    @cached_property
    def has_handler(self) -> bool:
        return ".on_signal(" in self._code

    @cached_property
    def signals(self) -> list[str]:
        return user_signals(self._code)

    @cached_property
    def task_variable(self) -> str:
        """The Slurm variable by which the script tells srun's tasks apart, if it reads one."""
        found = re.search(r"SLURM_(PROCID|LOCALID|NODEID)", self._code)
        return found[0] if found else ""

    @property
    def has_inline_dependencies(self) -> bool:
        return "# /// script" in self.entry.script.text

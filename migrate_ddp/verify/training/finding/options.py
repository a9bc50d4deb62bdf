"""The argparse options that a script declares."""

import ast
import re
from dataclasses import dataclass

from codemods.analysis.inference.project import Project
from codemods.analysis.source.script_options import options, setting_name
from codemods.analysis.source.syntax import argument, last_name, string
from codemods.rules.ddp.edits.one_gpu_wraps import gpu_origins
from codemods.rules.ddp.edits.wrap_conditions import guards_of_wraps
from codemods.rules.ddp.scripts.entry_points import EntryPoint


@dataclass(frozen=True)
class Option:
    name: str
    call: ast.Call

    @property
    def flags(self) -> list[str]:
        """Empty for a positional argument."""
        return [flag for flag in map(string, self.call.args) if flag and flag.startswith("-")]

    @property
    def flag(self) -> str:
        return max(self.flags, key=len)

    @property
    def is_switch(self) -> bool:
        return self.setting("action") in ("store_true", "store_false", "store_const", "count")

    @property
    def is_required(self) -> bool:
        return bool(self.setting("required")) if self.flags else self.setting("nargs") in (None, "+")

    @property
    def type(self) -> str:
        node = argument(self.call, None, "type")
        return last_name(node) if node else ""

    @property
    def choices(self) -> list[str]:
        """Those that are declared, or else the words of the help text that could be one."""
        if isinstance(declared := self.setting("choices"), list | tuple):
            return list(map(str, declared))
        listed = re.search(r"\w+( *\| *\w+)+", str(self.setting("help")))
        return re.findall(r"\w+", listed[0]) if listed else []

    def setting(self, keyword: str) -> object:
        """None if it is not given, and `...` if it is computed."""
        node = argument(self.call, None, keyword)
        try:
            return ast.literal_eval(node) if node else None
        except (ValueError, TypeError):
            return ...


def declared(entry: EntryPoint) -> list[Option]:
    """The script's own come first, and hide those of the same name in the modules that it imports."""
    found: dict[str, Option] = {}
    for module in entry.reach.modules:
        for name, call in options(module).items():
            if call in entry.reach:
                found.setdefault(name, Option(name, call))
    return list(found.values())


def switching_on(project: Project, entry: EntryPoint) -> set[str]:
    """The names of the settings that must be true for the script to wrap its model."""
    tests = [it.node for it, _ in guards_of_wraps(project, entry) if it.kind != "count" and it.on]
    given = (origin.value for test in tests for origin in gpu_origins(project, test))
    return {setting_name(node) for node in (*tests, *given) if node}

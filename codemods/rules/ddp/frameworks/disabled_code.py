"""Code that cannot run while some options keep their defaults.

if args.launcher == "none": ...
else: init_dist(args.launcher)
"""

import ast
import re
from collections.abc import Mapping

from codemods.analysis.inference.project import Project
from codemods.analysis.source.script_options import setting_name
from codemods.analysis.source.syntax import argument, assigned_value, is_load, last_name, parent, string
from codemods.rules.ddp.scripts.dead_code import DeadCode
from codemods.rules.ddp.scripts.reach import Reach

_DEPTH = 7


def default_of(option: ast.Call) -> ast.Constant | None:
    """What argparse gives an option that the command leaves out, if that is a constant."""
    action, given = string(argument(option, None, "action")) or "", argument(option, None, "default")
    if given is None:
        return ast.Constant(action == "store_false" if re.match("store_(true|false)", action) else None)
    try:
        value = ast.literal_eval(given)
    except ValueError:
        return None
    kind = last_name(argument(option, None, "type") or option)
    is_converted = isinstance(value, str) and kind not in ("", "str")  # argparse applies `type` to a string
    return None if is_converted or isinstance(value, list | tuple | dict | set) else ast.Constant(value)


class DisabledCode(DeadCode):
    """The code that is dead while the `pinned` options have these values.

    Settings are matched by name alone, so `args.dist`, `opt["dist"]` and `self.dist` count as one.
    """

    def __init__(self, project: Project, reach: Reach, pinned: Mapping[str, ast.Constant]) -> None:
        super().__init__(project, reach)
        self._pinned, self._pending, self._uses = pinned, set[str](), 0

    def __contains__(self, node: ast.AST) -> bool:
        return bool(self._pinned) and self.is_dead(node, _DEPTH)

    def literals(self, node: ast.expr | None, depth: int) -> list[ast.expr | None]:
        name = setting_name(node) if isinstance(node, ast.Attribute | ast.Subscript | ast.Call) else ""
        if not name or not depth:
            return super().literals(node, depth)
        values: list[ast.expr | None] = [self._pinned[name]] if name in self._pinned else []
        uses, self._uses = self._uses, self._uses + len(values)
        if name in self._pending:  # what it held before the assignment that is being looked at
            return values or [None]
        self._pending.add(name)
        for store in self._stores(name):
            if not self.is_dead(store, depth - 1):
                values += self.literals(assigned_value(store), depth - 1)
        self._pending.remove(name)
        # A setting that no pinned option decides may also come from a file.
        return values if values and self._uses > uses else [None]

    def _stores(self, name: str) -> list[ast.expr]:
        found: list[ast.Attribute | ast.Subscript] = []
        for module in (module for module in self._reach.modules if name in module.text):
            found += module.attributes.get(name, ())
            found += [it for it in map(parent, module.strings(name)) if isinstance(it, ast.Subscript)]
        return [node for node in found if not is_load(node) and node in self._reach]

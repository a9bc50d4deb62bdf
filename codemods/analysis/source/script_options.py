"""A program's options and settings.

parser.add_argument("--gpu-ids")    # the option `gpu_ids`
args.gpu_ids, config["gpu_ids"]     # reads of that setting
"""

import ast
import re
from collections.abc import Iterable

from codemods.analysis.source.files import Module, per_file
from codemods.analysis.source.syntax import argument, last_name, string

SETTINGS = re.compile(r"(^|_)(args?|opts?|options|cfgs?|conf|configs?|flags|h?params|settings|hps?)$", re.I)
"""The names of objects that hold a program's settings."""


def setting_name(node: ast.AST) -> str:
    """`gpu` for `gpu`, `args.gpu` and `config["gpu"]`."""
    if isinstance(node, ast.Subscript):
        return string(node.slice) or ""
    if isinstance(node, ast.Call) and last_name(node.func) in ("get", "getattr"):
        return string(argument(node, int(isinstance(node.func, ast.Name)))) or ""
    return last_name(node)


@per_file
def options(module: Module) -> dict[str, ast.Call]:
    """A file's argparse options, by the attribute that each sets."""
    found = {}
    for call in module.calls("add_argument"):
        flags = sorted(filter(None, map(string, call.args)), key=lambda flag: not flag.startswith("--"))
        if name := string(argument(call, None, "dest")) or next(iter(flags), ""):
            found[name.lstrip("-").replace("-", "_")] = call
    return found


def declarations(modules: Iterable[Module], name: str) -> list[ast.Call]:
    """The `add_argument` calls for one option in these files."""
    return [call for module in modules if (call := options(module).get(name))]

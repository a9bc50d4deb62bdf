"""One step along a value's path: from a variable to its reads, or back to what it was given."""

import ast
import re

from codemods.analysis.inference.classes import class_around, own_attribute
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module, per_file
from codemods.analysis.source.syntax import (
    argument,
    assigned_value,
    call_taking,
    function_of,
    is_load,
    last_name,
    statement_of,
    string,
    targets_of,
)

LOGGING = words(
    """print pprint write writerow debug info warn warning error critical exception log set_description
    set_postfix add_scalar add_text flush"""
)
SETTINGS = re.compile(r"(^|_)(args?|opts?|options|cfgs?|conf|configs?|flags|h?params|settings|hps?)$", re.I)
"""The names of objects that hold a program's settings."""


def _accesses(project: Project, node: ast.Attribute) -> list[ast.Attribute]:
    """The same attribute elsewhere: of `self` in its classes, of anything else by its name."""
    if own_attribute(node) and (cls := class_around(node)):
        return project.classes.family_accesses(cls, node.attr)
    return [found for found in project.attributes(node.attr) if not own_attribute(found)]


def holders_of(project: Project, value: ast.expr) -> list[ast.AST]:
    """What a value is assigned to, and the parameters that a call passes it to."""
    call = call_taking(value)
    return [*targets_of(value), *(project.calls.receivers(value, call) if call else ())]


def reads(project: Project, target: ast.AST) -> list[ast.expr]:
    if isinstance(target, ast.Name | ast.arg):
        return list(scopes.uses(target))
    if isinstance(target, ast.Attribute):
        return [node for node in _accesses(project, target) if is_load(node)]
    return []


def is_only_logged(project: Project, node: ast.AST) -> bool:
    """Whether the statement around a node only logs, or sets variables that are only logged."""

    def logs(statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(value=ast.Call(func=function)):
                return last_name(function) in LOGGING
        return False

    statement = statement_of(node)
    if isinstance(statement, ast.Assign) and all(type(target) is ast.Name for target in statement.targets):
        uses = [use for target in statement.targets for use in reads(project, target)]
        return bool(function_of(statement)) and all(logs(statement_of(use)) for use in uses)
    return logs(statement)


def sources(project: Project, node: ast.expr) -> list[ast.expr | None]:
    """The expressions that a variable or attribute was given. None stands for one that is not written out."""
    found: list[ast.expr | None] = []
    if isinstance(node, ast.Attribute):
        found += [assigned_value(store) for store in _accesses(project, node) if not is_load(store)]
    for binding in scopes.bindings(node) if isinstance(node, ast.Name) else ():
        if isinstance(binding, ast.arg):
            passed, complete = project.calls.passed_to(binding)
            found += passed if complete else [*passed, None]
        else:
            found.append(assigned_value(binding))
    return found or [None]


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

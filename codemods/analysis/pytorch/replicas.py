"""Finds the code that runs on a replica: each module's `forward`, and what it calls.

def forward(self, x):
    return self.project(x)  # so `project` runs on a replica too
"""

import ast
from collections.abc import KeysView
from itertools import filterfalse

from codemods.analysis.inference import torch_api
from codemods.analysis.inference.classes import is_constructor
from codemods.analysis.inference.graph import reachable
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import Function
from codemods.analysis.pytorch.wrappers import outer_classes
from codemods.analysis.source.syntax import Callable, Def, function_of, within


def replica_functions(project: Project) -> KeysView[Callable]:
    """The functions that run on a replica, as an ordered set. Ask through `project.fact`.

    Constructors are left out, since an object that is made in `forward` is no replica. So is the
    `forward` of a module that wraps its own submodules, which runs only once.
    """
    classes = project.classes
    outer = project.fact(outer_classes)
    roots: list[Callable] = []
    for cls in classes.modules:
        if not classes.external_bases(cls) & torch_api.WRAPPERS and cls not in outer:
            roots += [m for m in cls.body if isinstance(m, Def) and m.name in ("forward", "__call__")]
            values = project.inference.union(classes.stores([cls], "forward"))
            roots += [value.node for value in values if isinstance(value, Function)]
    return reachable(roots, lambda it: filterfalse(is_constructor, project.calls.called_by(it))).keys()


def runs_on_replica(project: Project, node: ast.AST) -> bool:
    replicated = project.fact(replica_functions)
    function = function_of(node)
    while function is not None and function not in replicated:
        function = function_of(function)
    return function is not None


def replica_calls(project: Project) -> list[ast.Call]:
    """Every call in the functions that run on a replica. Ask through `project.fact`."""
    functions = project.fact(replica_functions)
    return list(dict.fromkeys(call for body in functions for call in within(body, ast.Call)))

"""Values that are only printed or logged, and so may differ between the ranks.

print(f"started on {socket.gethostname()}")
"""

import ast

from codemods.analysis.inference.dataflow import reads
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.source.syntax import function_of, last_name, statement_of

LOGGING = words(
    """print pprint write writerow debug info warn warning error critical exception log set_description
    set_postfix add_scalar add_text flush"""
)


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

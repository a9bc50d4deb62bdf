"""Whether a file is a script or a test.

for epoch in range(10): ...    # at the top level: a script
class NetTest(unittest.TestCase): ...
"""

import ast
import re
from posixpath import basename

from codemods.analysis.source.files import Module, per_file
from codemods.analysis.source.syntax import is_main_guard


@per_file
def runs_code_at_import(module: Module) -> bool:
    """Whether a file's top level does more than define things and prepare its imports."""

    def works(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.If):
            return not is_main_guard(statement) and any(map(works, statement.body + statement.orelse))
        if isinstance(statement, ast.Try):
            return any(map(works, statement.body))
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            return not ast.unparse(statement.value.func).startswith(
                ("sys.", "warnings.", "matplotlib.", "torch.serialization.")
            )
        return isinstance(statement, ast.For | ast.While | ast.With)

    return any(map(works, module.tree.body))


@per_file
def is_test(module: Module) -> bool:
    imported = {alias.name for node in module.nodes(ast.Import) for alias in node.names}
    imported |= {node.module or "" for node in module.nodes(ast.ImportFrom) if not node.level}
    in_suite = "tests" in module.path.split("/") and basename(module.path).startswith("test_")
    if in_suite or imported.isdisjoint({"pytest", "unittest"}):
        return in_suite
    # An import of pytest or unittest is not enough: editors add those to scripts by mistake.
    names = [module.path, *(node.name for node in module.nodes(ast.FunctionDef))]
    has_suite = "TestCase" in module.text or "pytest." in module.text
    return has_suite or any(re.search(r"(^|/|_)(conf)?tests?(_|/|\.py$)", name) for name in names)

"""Every package that the scripts import and the interpreter lacks, where a start shows only the first."""

import ast
import shlex
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from codemods.analysis.inference.project import Project
from codemods.analysis.source.imports import SUPPORT_MODULE
from codemods.analysis.source.syntax import is_main_guard
from migrate_ddp.verify.sandbox import Sandbox

_LIST_MISSING = """
import importlib.util, sys
with open(sys.argv[1], "w") as file:
    print(*(name for name in sys.argv[2:] if not importlib.util.find_spec(name)), file=file)
"""


def required(project: Project, script: str) -> set[str]:
    """What is imported whenever the script starts. An import under `try` or `if` may be optional."""
    found: set[str] = set()
    paths = [script]
    for module in filter(None, map(project.module, paths)):
        guarded = (it.body for it in module.tree.body if isinstance(it, ast.If) and is_main_guard(it))
        for statement in (
            *module.tree.body,
            *(it for body in guarded for it in body if module.path == script),
        ):
            if isinstance(statement, ast.Import):
                names = [alias.name for alias in statement.names]
            elif isinstance(statement, ast.ImportFrom):
                names = [] if statement.level else [statement.module or ""]
            else:
                continue
            paths += [path for path in project.loaded_by(statement) if path not in paths]
            found.update(name.partition(".")[0] for name in names)
    own = {name for children in project.imports.children.values() for name in children}
    return found - own - sys.stdlib_module_names - {SUPPORT_MODULE, project.options.folder_name}


def missing(sandbox: Sandbox, commit: str, names: Iterable[str]) -> set[str]:
    """The interpreter is asked, since a folder does not show what is installed in editable mode."""
    answer = Path(tempfile.mkdtemp(dir=sandbox.scratch), "missing")
    command = shlex.join(["python", "-c", _LIST_MISSING, str(answer), *sorted(names)])
    sandbox.run(commit, command, "start-packages.log", (), {})
    return set(answer.read_text().split()) if answer.exists() else set()

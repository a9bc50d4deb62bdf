"""The current GPU is a setting of each thread, so a new thread starts on the first GPU on every rank.

threading.Thread(target=prefetch).start()  # where prefetch calls .cuda()
"""

import ast
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import argument, first_statement, last_name, text
from codemods.editing.edits import Insert, Support
from codemods.rules.ddp.edits.changes import Change


def thread_functions(project: Project, module: Module) -> Iterator[ast.FunctionDef]:
    """The functions that a file's threads start in."""
    if "Thread" not in module.text:
        return
    targets = [argument(call, 1, "target") for call in module.calls("Thread")]
    tasks = module.calls("submit", *(("map", "imap", "apply_async") if "ThreadPool" in module.text else ()))
    targets += [argument(call, 0) for call in tasks if isinstance(call.func, ast.Attribute)]
    found = [function for target in targets for function in project.calls.functions(target)]
    found += [it for start in found if isinstance(start, ast.Lambda) for it in project.calls.called_by(start)]
    for cls in module.nodes(ast.ClassDef):
        if any(last_name(base) == "Thread" for base in cls.bases):
            found += project.classes.methods(cls, "run")
    yield from (it for it in dict.fromkeys(found) if isinstance(it, ast.FunctionDef))


def thread_changes(project: Project, module: Module) -> Iterator[Change]:
    for function in thread_functions(project, module):
        code, first = "".join(map(text, project.calls.reach([function]))), first_statement(function)
        if first and ("cuda" in code or ".to(" in code) and "use_own_gpu" not in text(function):
            edit = Insert(first, (Support("use_own_gpu"), "()"))
            yield Change(first, "this thread would use the first GPU on every rank", (edit,))

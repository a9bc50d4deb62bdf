"""Code that runs at a different moment on each rank, where a collective would deadlock.

signal.signal(signal.SIGTERM, save_and_exit)
def write(self, text): open(self.path, "a").write(text)  # stands in for sys.stdout
"""

import ast
from collections.abc import Iterable, Iterator

from codemods.analysis.inference.classes import class_of
from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import argument, decorated, function_of, last_name, text, within
from codemods.editing.edits import Decorate, Support
from codemods.rules.ddp.edits.changes import Change, renamed

# Progress bars and logs call the first three, and the garbage collector the last.
_UNSYNCHRONIZED = ("write", "flush", "emit", "__del__")


def signal_changes(project: Project, module: Module) -> Iterator[Change]:
    for call in project.calls_in(module, words("signal.signal")):
        handler, number = argument(call, 1), argument(call, 0)
        # SIGALRM is a timeout, which must interrupt its own process at once.
        if handler and number and not last_name(handler).startswith("SIG_") and "ALRM" not in text(number):
            yield renamed(call.func, "on_signal", "each rank would run this handler at another step")


def unsynchronized_changes(project: Project, changes: Iterable[Change]) -> Iterator[Change]:
    """Marks the methods of a stream or a log handler in which `changes` would add a barrier."""
    functions = (function_of(change.node) for change in changes)
    for cls in dict.fromkeys(filter(None, map(class_of, functions))):
        methods = [it for it in cls.body if isinstance(it, ast.FunctionDef) and it.name in _UNSYNCHRONIZED]
        is_stream = {"write", "flush"} <= {it.name for it in methods}
        for method in methods:
            reached = project.calls.reach([method])
            called = {last_name(call.func) for it in reached for call in within(it, ast.Call)}
            is_due = is_stream or method.name in ("emit", "__del__")
            if is_due and called & {"open", "close"} and not decorated(method, "unsynchronized"):
                edit = Decorate(method, (Support("unsynchronized"), "()"))
                yield Change(
                    method, "the ranks would reach the barrier in this method at different times", (edit,)
                )

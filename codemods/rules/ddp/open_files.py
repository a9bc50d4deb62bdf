"""Files that are opened for writing, and temporary files."""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.project import Project
from codemods.analysis.source import Module
from codemods.analysis.syntax import (
    argument,
    call_of,
    call_taking,
    last_name,
    parent,
    statement_of,
    string,
    text,
    within,
)
from codemods.analysis.torch_api import words
from codemods.analysis.values import Plain
from codemods.editing.edits import AddArgument, Insert, Support
from codemods.rules.ddp.changes import Change, calls_named, calls_of, deferred, renamed, routed
from codemods.rules.ddp.workers import runs_in_worker
from codemods.rules.ddp.writes import FAULT

_OPEN = words("open io.open builtins.open")
_OTHER_OPENERS = words(
    """codecs.open gzip.open gzip.GzipFile bz2.open bz2.BZ2File lzma.open tarfile.open zipfile.ZipFile
    h5py.File tables.open_file wave.open jsonlines.open soundfile.SoundFile"""
)
_ALWAYS_WRITE = words("pandas.ExcelWriter matplotlib.backends.backend_pdf.PdfPages")
_TEMPORARY = words("tempfile.TemporaryDirectory tempfile.NamedTemporaryFile tempfile.mkstemp")
_PURE = words("open join format str repr vars dict list len float int round dumps item tolist state_dict")


def open_changes(project: Project, module: Module) -> Iterator[Change]:
    for call in calls_named(module, "open"):
        names = project.names(call.func)
        is_method = isinstance(call.func, ast.Attribute) and all(name.startswith("path") for name in names)
        mode = argument(call, 0 if is_method else 1, "mode")
        if is_method and not names and not re.fullmatch("[rwaxbt+]{1,3}", string(mode) or ""):
            continue
        if (is_method or names & _OPEN) and may_write(project, mode) and "devnull" not in text(call):
            yield _opened_once(project, call, is_method)
    for call in calls_of(project, module, _OTHER_OPENERS):
        if call.args and may_write(project, argument(call, 1, "mode")):
            yield routed(call, "open_with", FAULT)
    for call in calls_of(project, module, _ALWAYS_WRITE):
        yield routed(call, "open_with", FAULT)
    for call in calls_of(project, module, _TEMPORARY):
        yield routed(call, "temporary", "this would have another name on each rank")


def may_write(project: Project, mode: ast.expr | None) -> bool:
    modes = project.infer(mode) if mode else ()
    return not all(isinstance(known, Plain) and re.fullmatch("r[btU]?(:.*)?", known.text) for known in modes)


def _opened_once(project: Project, call: ast.Call, is_method: bool) -> Change:
    in_worker = runs_in_worker(project, call)
    user = None if in_worker else _only_user(call)
    if user and all(last_name(other.func) in _PURE for other in within(user, ast.Call) if other is not user):
        return deferred(user, "once", FAULT)
    edits = list(renamed(call.func, "open_atomically" if in_worker else "open_once", FAULT).edits)
    if is_method and isinstance(call.func, ast.Attribute):
        edits.append(AddArgument(call, (call.func.value,), 0))
    if user:
        edits.append(Insert(statement_of(user), (Support("barrier"), "()"), after=True))
    return Change(call, FAULT, tuple(edits))


def _only_user(call: ast.Call) -> ast.Call | None:
    """A statement like `json.dump(x, open(...))`. It calls no close(), so the ranks wait for all of it."""
    user = call_taking(call) or (call_of(parent(call)) if isinstance(parent(call), ast.Attribute) else None)
    if user is None or not isinstance(parent(user), ast.Expr):
        return None
    writers = ("dump", "safe_dump", "save", "print", "write", "writelines", "close")
    return user if last_name(user.func) in writers else None

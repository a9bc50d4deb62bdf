"""Files that are opened for writing, and temporary files.

with open(path, "w") as file: ...
tempfile.NamedTemporaryFile()
"""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.torch_api import words
from codemods.analysis.inference.values import Plain
from codemods.analysis.source import scopes
from codemods.analysis.source.files import Module
from codemods.analysis.source.syntax import (
    argument,
    block_of,
    call_of,
    call_taking,
    function_of,
    inside,
    last_name,
    parent,
    statement_of,
    string,
    targets_of,
    text,
    within,
)
from codemods.editing.edits import AddArgument, Insert, Support
from codemods.rules.ddp.edits.changes import Change, deferred, renamed, routed
from codemods.rules.ddp.edits.writes import FAULT
from codemods.rules.ddp.scripts.workers import writes_per_rank

_OPEN = words("open io.open builtins.open")
_OTHER_OPENERS = words(
    """codecs.open gzip.open gzip.GzipFile bz2.open bz2.BZ2File lzma.open tarfile.open zipfile.ZipFile
    h5py.File tables.open_file wave.open jsonlines.open soundfile.SoundFile tensorflow.io.gfile.GFile
    tensorflow.gfile.GFile tensorflow.gfile.Open"""
)
_ALWAYS_WRITE = words("pandas.ExcelWriter matplotlib.backends.backend_pdf.PdfPages")
_TEMPORARY = words("tempfile.TemporaryDirectory tempfile.NamedTemporaryFile tempfile.mkstemp")
_WRITERS = words("dump safe_dump save print write writelines flush")
_PURE = words("open join format str repr vars dict list len float int round dumps item tolist state_dict")


def open_changes(project: Project, module: Module) -> Iterator[Change]:
    for call in module.calls("open"):
        names = project.names(call.func)
        is_method = isinstance(call.func, ast.Attribute) and all(name.startswith("path") for name in names)
        mode = argument(call, 0 if is_method else 1, "mode")
        if is_method and not names and not re.fullmatch("[rwaxbt+]{1,3}", string(mode) or ""):
            continue
        if (is_method or names & _OPEN) and may_write(project, mode) and "devnull" not in text(call):
            yield _opened_once(project, call, is_method)
    for call in project.calls_in(module, _OTHER_OPENERS):
        if call.args and may_write(project, argument(call, 1, "mode")):
            yield routed(call, "open_with", FAULT)
    for call in project.calls_in(module, _ALWAYS_WRITE):
        yield routed(call, "open_with", FAULT)
    for call in project.calls_in(module, _TEMPORARY):
        yield routed(call, "temporary", "this would have another name on each rank")


def may_write(project: Project, mode: ast.expr | None) -> bool:
    modes = project.infer(mode) if mode else ()
    return not all(isinstance(known, Plain) and re.fullmatch("r[btU]?(:.*)?", known.text) for known in modes)


def _opened_once(project: Project, call: ast.Call, is_method: bool) -> Change:
    is_per_rank = writes_per_rank(project, call)
    user = None if is_per_rank else _only_user(call)
    if user and all(last_name(other.func) in _PURE for other in within(user, ast.Call) if other is not user):
        return deferred(user, "once", FAULT)
    helper = "open_checkpoint" if _holds_a_checkpoint(call) and not is_method else "open_once"
    edits = list(renamed(call.func, "open_atomically" if is_per_rank else helper, FAULT).edits)
    if is_method and isinstance(call.func, ast.Attribute):
        edits.append(AddArgument(call, (call.func.value,), 0))
    if user:
        edits.append(Insert(statement_of(user), (Support("barrier"), "()"), after=True))
    if not is_per_rank:
        edits += _closing(call)
    return Change(call, FAULT, tuple(edits))


def _holds_a_checkpoint(call: ast.Call) -> bool:
    """Whether this is `with open(path, "wb") as file:` around nothing but `save` or `dump` calls."""
    item = parent(call)
    if not (isinstance(item, ast.withitem) and isinstance(item.optional_vars, ast.Name)):
        return False
    if len(call.args) != 2 or call.keywords or string(call.args[1]) != "wb":
        return False
    statements = (getattr(it, "value", None) for it in getattr(parent(item), "body", ()))
    return all(isinstance(it, ast.Call) and last_name(it.func) in ("save", "dump") for it in statements)


def _closing(call: ast.Call) -> Iterator[Insert]:
    """Adds `close()` for a file that is left to the garbage collector. The ranks synchronise there."""
    targets, statement = targets_of(call), statement_of(call)
    if len(targets) != 1 or not isinstance(targets[0], ast.Name) or not function_of(call):
        return
    uses, block = scopes.uses(targets[0]), block_of(statement)
    users = [_user(use) for use in uses]
    if not uses or not all(user and last_name(user.func) in _WRITERS for user in users):
        return
    holders = [next((other for other in block if inside(use, other)), None) for use in uses]
    last = holders[-1]
    is_local = all(holders) and all(function_of(use) is function_of(call) for use in uses)
    if last and is_local and not isinstance(last, ast.Return):
        yield Insert(last, (f"{targets[0].id}.close()",), after=True)


def _user(file: ast.expr) -> ast.Call | None:
    """The call that a file is handed to, or of one of its methods."""
    return call_taking(file) or (call_of(parent(file)) if isinstance(parent(file), ast.Attribute) else None)


def _only_user(call: ast.Call) -> ast.Call | None:
    """The outer call of `json.dump(x, open(...))`. It has no `close()` at which ranks could wait."""
    user = _user(call)
    is_statement = user and isinstance(parent(user), ast.Expr)
    return user if user and is_statement and last_name(user.func) in {*_WRITERS, "close"} else None

"""Writes to the disk. Rank 0 makes them while the others wait.

os.makedirs(folder), np.save(path, scores), frame.to_csv(path)
"""

import ast
import re
from collections.abc import Iterator

from codemods.analysis.inference.project import Project
from codemods.analysis.inference.values import UNKNOWN, External, Made, Plain
from codemods.analysis.source.files import Module
from codemods.analysis.source.imports import SUPPORT_MODULE
from codemods.analysis.source.syntax import (
    Def,
    argument,
    arguments,
    call_of,
    is_load,
    last_name,
    parent,
    string,
    text,
)
from codemods.editing.edits import Code, Support, replace
from codemods.rules.ddp.edits import write_tables as tables
from codemods.rules.ddp.edits.changes import Change, is_handled, renamed, routed
from codemods.rules.ddp.scripts.workers import writes_per_rank

FAULT = "every rank would write this"
_CANDIDATES = (
    {
        name.rpartition(".")[2]
        for name in tables.FILE_SYSTEM_FUNCTIONS | tables.COPY_FUNCTIONS | tables.OTHER_FUNCTIONS
    }
    | tables.FILE_SYSTEM_METHODS
    | tables.METHODS_TAKING_A_PATH
    | tables.PATH_WRITE_METHODS
    | tables.UPLOADS
)
_HANDED_ON = {"torch.save", *tables.FILE_SYSTEM_FUNCTIONS, *tables.COPY_FUNCTIONS}
_HANDED_ON_NAMES = {name.rpartition(".")[2] for name in _HANDED_ON}
_WRITER = re.compile(r"(im|mim|vol)?(save|write)(?!r|lines|d_|_for_|_hyper|_on_)|Write(Image|Transform)")
_NO_FILES = ("sys.", "tqdm.", "wandb.", "os.write", "mlflow.", f"{SUPPORT_MODULE}.")
_PATH_SECOND = re.compile(
    r"torch\.(jit\.)?save|.*\.save_image|joblib\.dump|shutil\.copy.*|nibabel\.save|.*WriteImage"
)
_STREAMS = re.compile(
    rf"open$|io\.|gzip\.|bz2\.|lzma\.|codecs\.|.*\(\)\.open$|.*TemporaryFile$|{SUPPORT_MODULE}\.(open|temp)"
)
_PICTURE = re.compile(r"(^|_|\b)(im|img|image|pil|pic|fig|grid|canvas|frames?|anim?|gif)(s?\b|_|\d)", re.I)
_PICTURE_FILE = re.compile(r"\.(png|jpe?g|gif|bmp|tiff?)\b")


def write_changes(project: Project, module: Module) -> Iterator[Change]:
    yield from _handed_on(project, module)
    for name in sorted({*_CANDIDATES & module.identifiers, *filter(_WRITER.match, module.identifiers)}):
        yield from (
            _guarded(project, name, call) for call in module.calls(name) if _writes(project, name, call)
        )


def _handed_on(project: Project, module: Module) -> Iterator[Change]:
    """Writers that are named here and called elsewhere, as in `map(os.remove, old)`."""
    for name in sorted(_HANDED_ON_NAMES & module.attributes.keys()):
        for node in module.attributes[name]:
            is_value = is_load(node) and not call_of(node) and not isinstance(parent(node), ast.Attribute)
            if is_value and project.names(node) & _HANDED_ON and not is_handled(project, node):
                code: Code = ("lambda *args, **kwargs: ", Support("once"), "(", node, ", *args, **kwargs)")
                yield Change(node, FAULT, (replace(node, *([Support("save")] if name == "save" else code)),))


def _writes(project: Project, name: str, call: ast.Call) -> bool:
    if isinstance(call.func, ast.Attribute) and _is_common_method(project, name, call):
        return False
    names = project.names(call.func)
    if project.calls.targets(call):
        return False
    if (
        names & (tables.FILE_SYSTEM_FUNCTIONS | tables.COPY_FUNCTIONS | tables.OTHER_FUNCTIONS)
        or name in tables.UPLOADS
    ):
        return True
    if any(known.startswith(_NO_FILES) for known in names):
        return False
    is_writer = _is_writer(project, name, call, names)
    return is_writer and not any(_is_stream(project, node) for node in arguments(call)[:2])


def _is_writer(project: Project, name: str, call: ast.Call, names: set[str]) -> bool:
    """Whether a function or method from outside the project writes, going by its name."""
    if any("()" not in known for known in names):
        return bool(_WRITER.match(name)) or name in tables.FILE_SYSTEM_METHODS
    if not isinstance(call.func, ast.Attribute):
        return False
    if name == "run":
        return any(known.startswith("ffmpeg.") for known in names)
    receiver = call.func.value
    if name in ("rename", "replace"):
        return _renames_a_path(project, call, receiver)
    if name == "write":
        return any("ElementTree" in known for known in names)
    if not names and name in project.fact(_method_names) and name not in tables.FILE_SYSTEM_METHODS:
        return name == "save" and bool(
            _PICTURE.search(text(receiver)) or _PICTURE_FILE.search(text(call))
        )  # else the project's own method
    if name in tables.METHODS_TAKING_A_PATH:
        return bool(call.args) or any(re.search("path|buf|writer|file", w.arg or "") for w in call.keywords)
    return name in tables.FILE_SYSTEM_METHODS | tables.PATH_WRITE_METHODS or (
        name.startswith("save") and bool(arguments(call))
    )


def _is_common_method(project: Project, name: str, call: ast.Call) -> bool:
    """Rules out `items.copy()` and `text.replace(a, b)` without the cost of inference."""
    if name not in ("copy", "remove", "replace", "run", "call", "dump", "move", "link", "export", "truncate"):
        return False
    if (name == "replace" and len(call.args) == 1) or (name == "run" and "ffmpeg" in text(call)):
        return False
    owner = call.func.value if isinstance(call.func, ast.Attribute) else None
    return not (owner and last_name(owner) in project.fact(_imported_names))


def _imported_names(project: Project) -> set[str]:
    aliases = (alias for module in project.modules for alias in module.nodes(ast.alias))
    return {"onnx", "gfile", *(alias.asname or alias.name for alias in aliases)}


def _method_names(project: Project) -> set[str]:
    return {node.name for cls in project.classes.all for node in cls.body if isinstance(node, Def)}


def _renames_a_path(project: Project, call: ast.Call, receiver: ast.expr) -> bool:
    if len(call.args) != 1 or call.keywords or isinstance(call.args[0], ast.Dict | ast.Starred | ast.Lambda):
        return False
    values = project.infer(receiver)
    if any(
        isinstance(value, Made | External) and value.name.startswith(("pathlib.", "path."))
        for value in values
    ):
        return True
    return UNKNOWN in values and bool(re.search(r"path|file|dir|te?mp|ckpt|checkpoint", text(call), re.I))


def _is_stream(project: Project, node: ast.expr) -> bool:
    """Whether an argument is a buffer or an open file. For a file, its `open` is edited instead."""
    if not isinstance(node, ast.Name | ast.Call) or last_name(getattr(node, "func", node)) == "state_dict":
        return False
    values = project.infer(node) - {Plain("none")}
    return bool(values) and all(isinstance(value, Made) and _STREAMS.match(value.name) for value in values)


def _guarded(project: Project, name: str, call: ast.Call) -> Change:
    """The change for one write: once for the job, or atomically where each rank has its own files."""
    names = project.names(call.func)
    if not writes_per_rank(project, call):
        return renamed(call.func, "save", FAULT) if names == {"torch.save"} else routed(call, "once", FAULT)
    if name in tables.PATH_WRITE_METHODS and isinstance(call.func, ast.Attribute):
        path: ast.expr | None = call.func.value
    else:
        path = argument(call, int(any(map(_PATH_SECOND.fullmatch, names))))
    is_whole_file = name not in tables.FILE_SYSTEM_METHODS and not names & (
        tables.FILE_SYSTEM_FUNCTIONS | tables.OTHER_FUNCTIONS
    )
    if path is None or not is_whole_file or string(argument(call, None, "mode")) == "a":
        return routed(call, "once" if is_whole_file or name.endswith("sync") else "on_any_rank", FAULT)
    draft = "draft" if "draft" not in text(call) else "ddp_draft"
    whole = replace(call, Support("write_atomically"), f"({text(path)}, lambda {draft}: ", call, ")")
    return Change(call, FAULT, (replace(path, draft), whole))

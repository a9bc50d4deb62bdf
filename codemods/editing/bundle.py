"""Builds a repository's support file from the definitions in `codemods.support` that it uses."""

import hashlib
import re
import sys
from collections.abc import Iterable
from functools import cache

from codemods import __version__
from codemods.analysis.inference.project import is_earlier_support
from codemods.analysis.source.files import Module
from codemods.editing.support_library import code_of, defined_by, free_names, library
from codemods.editing.transformer import EditError

_HEADER = '''"""Helpers for running this repository on several GPUs. They need only torch.

Added by migrate-ddp {version} (checksum {checksum}). The file is yours: edit it freely.
"""
'''
_SHORT = 20
"""A file with at most this many definitions needs no headings."""
_STAMP = re.compile(r"migrate-ddp (\S+) \(checksum (\w+)\)")


def _import_lines(imports: Iterable[tuple[str, str, str]]) -> str:
    by_origin: dict[str, list[str]] = {}
    sections: tuple[list[str], list[str]] = [], []
    for _, origin, imported in sorted(imports, key=lambda entry: entry[1:]):
        by_origin.setdefault(origin, []).append(imported)
    for origin, names in by_origin.items():
        lines = (
            {origin: f"from {origin} import {', '.join(names)}\n"}
            if origin
            else {n: f"import {n}\n" for n in names}
        )
        for name, line in lines.items():
            sections[re.split(r"\W", name)[0] not in sys.stdlib_module_names].append(line)
    return "".join(f"\n{''.join(section)}" for section in sections if section)


def _closure(names: Iterable[str], present: set[str]) -> tuple[str, str]:
    """The import lines and the code that these names need, beyond the names that are present."""
    definitions, imports = library()
    by_name = {name: definition for definition in definitions for name in definition.names}
    queue = [by_name[name] for name in names if name in by_name and name not in present]
    for definition in queue:
        queue += {by_name[name] for name in definition.needs - present if name in by_name}.difference(queue)
    needed = {name for definition in queue for name in definition.needs} - present
    code, after_block, section = "", True, ""
    has_sections = len(queue) > _SHORT
    for definition in filter(set(queue).__contains__, definitions):
        heading = f"# --- {definition.section} ---\n" * (has_sections and definition.section != section)
        code += "\n\n" * bool(after_block or definition.is_block or heading) + heading + definition.code
        after_block, section = definition.is_block, definition.section
    return _import_lines(entry for entry in imports if entry[0] in needed), code


def joins_the_job(names: Iterable[str]) -> bool:
    """Whether any of these helpers depends on `setup()`, and so must come from the same file."""
    return any(map(_reads_the_job, names))


@cache
def _reads_the_job(name: str) -> bool:
    return "class _Job:" in _closure([name], set())[1]


def is_bundle(module: Module) -> bool:
    """Whether a file began as a support file, however it was edited since."""
    return "migrate-ddp" in module.text or any(
        definition.is_block and definition.code in module.text for definition in library()[0]
    )


def _checksum(text: str) -> str:
    """Of a file with its stamp left out, whatever its line ends."""
    return hashlib.sha256(_STAMP.sub("", text, 1).replace("\r\n", "\n").encode()).hexdigest()[:12]


def _is_unedited(module: Module) -> bool:
    stamp = _STAMP.search(module.text)
    return stamp is not None and stamp[2] == _checksum(module.text)


def _check_fit(module: Module, code: str) -> None:
    """Private helpers change between releases, so today's code cannot lean on those of another one."""
    if (stamp := _STAMP.search(module.text)) and stamp[1] == __version__:
        return
    today = {name: definition.code for definition in library()[0] for name in definition.names}
    held = {name: code_of(module, it) for it in module.tree.body for name in defined_by(it)}
    shared = (name for name in free_names(code) & held.keys() & today.keys() if name.startswith("_"))
    if any(held[name].split() != today[name].split() for name in shared):
        raise EditError(
            f"{module.path} is from another release, so it can be neither replaced nor added to; "
            "move it away, run this again, and make any edits of yours in the new one"
        )


def all_names() -> set[str]:
    return {name for definition in library()[0] for name in definition.names}


def bundle(names: Iterable[str], existing: Module | None = None) -> str:
    """A support file that defines these names. One that the user has edited is only added to."""
    if existing is None:
        text = _HEADER + "".join(_closure(names, set()))
        stamp = "{version} (checksum {checksum})"
        checksum = _checksum(text.replace(stamp, "0 (checksum 0)", 1))
        return text.replace(stamp, stamp.format(version=__version__, checksum=checksum), 1)
    present = {name for statement in existing.tree.body for name in defined_by(statement)}
    newline = "\r\n" if "\r\n" in existing.text else "\n"
    if _is_unedited(existing) and not is_earlier_support(existing):  # the scripts lean on how that one works
        public = {name for name in present & all_names() if not name.startswith("_")}
        return bundle({*public, *names}).replace("\n", newline)
    imports, code = _closure(names, present)
    _check_fit(existing, code)
    return existing.text + (imports + code).replace("\n", newline)

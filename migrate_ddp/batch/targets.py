"""Which repositories a batch covers, and the options of each."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from migrate_ddp.errors import Refusal
from migrate_ddp.git.command import run, without_credentials
from migrate_ddp.git.repository import is_url, name_in
from migrate_ddp.project import settings
from migrate_ddp.project.discovery import is_tool_folder, work_tree_top

_MAX_LIST_BYTES = 1_000_000
_FOLDER_DEPTH = 3
_COMMENT = re.compile(r"(?:^|\s)#.*")
_BULLET = re.compile(r"^(?:[-*•]|\d+[.)])\s+")
_HOST_WITHOUT_SCHEME = re.compile(r"(?:[^/\s]*@)?(?:www\.)?(?:github\.com|gitlab\.com|bitbucket\.org)/")


@dataclass(frozen=True)
class Target:
    name: str
    location: str
    """An absolute path, or a URL that may hold credentials."""
    options: dict[str, Any]
    """Settings by the names of their fields, and `python` and `verify`."""

    @property
    def shown(self) -> str:
        return without_credentials(self.location) if is_url(self.location) else self.location

    @property
    def slug(self) -> str:
        """A file name that stays the same whatever else is in the batch."""
        place = self.shown.rstrip("/").removesuffix(".git")
        readable = re.sub(r"[^A-Za-z0-9_]+", "-", name_in(place)).strip("-")[:60]
        return f"{readable}-{hashlib.sha256(os.fsencode(place)).hexdigest()[:8]}"


class Targets:
    """Options apply in this order: a file's defaults, the command line, a repository's own entry."""

    def __init__(self, arguments: Sequence[str], files: Sequence[Path], options: dict[str, Any]) -> None:
        self._options = {name: value for name, value in options.items() if value not in (None, ())}
        self._found: dict[str, Target] = {}
        self.passed_over: list[Path] = []
        """Folders beside the repositories that are not repositories."""
        for argument in arguments:
            if not os.path.isfile(argument):
                self._add(argument, Path(), self._options)
        for file in (*files, *(Path(argument) for argument in arguments if os.path.isfile(argument))):
            self._add_file(file)
        if not self._found:
            raise Refusal("name at least one repository, a folder of repositories, or a file that lists them")

    def __iter__(self) -> Iterator[Target]:
        names = Counter(target.name for target in self._found.values())
        for target in self._found.values():
            longer = "/".join(re.split("[/:]", target.shown.rstrip("/"))[-2:]).removesuffix(".git")
            yield replace(target, name=longer) if names[target.name] > 1 else target

    def _add_file(self, file: Path) -> None:
        if file.stat().st_size > _MAX_LIST_BYTES:
            raise Refusal(f"{file} is too large for a list of repositories: the limit is 1 MB")
        if file.suffix == ".toml":
            self._add_toml(file)
            return
        try:
            text = file.read_text(encoding="utf-8-sig")
        except UnicodeError as error:
            raise Refusal(f"{file} is not UTF-8 text: {error}") from error
        for line in text.splitlines():
            for entry in _entries(line, file.parent):
                self._add(entry, file.parent, self._options)

    def _add_toml(self, file: Path) -> None:
        document = settings.parse_toml(file)
        if document.pop("version", 1) != 1:
            raise Refusal(f"{file} has a version that needs a newer migrate-ddp")
        defaults, entries = document.pop("defaults", {}), document.pop("repository", None)
        tables = [defaults, *entries] if isinstance(entries, list) else [None]
        if document or not all(isinstance(table, dict) for table in tables):
            raise Refusal(f"{file} must hold [[repository]] tables, and may hold one [defaults] table")
        shared = _options(defaults, file) | self._options
        for entry in entries:
            places = [entry.pop(key) for key in ("path", "url") if key in entry]
            if len(places) != 1 or not isinstance(places[0], str):
                raise Refusal(f"{file}: each [[repository]] needs either a path or a url")
            self._add(places[0], file.parent, shared | _options(entry, file))

    def _add(self, entry: str, start: Path, options: dict[str, Any]) -> None:
        if _HOST_WITHOUT_SCHEME.match(entry) and not os.path.exists(start / entry):
            entry = f"https://{entry}"
        if is_url(entry):
            found = [Target(name_in(entry), entry, options)]
        else:
            folder = Path(os.path.realpath(start / os.path.expanduser(entry)))
            found = [Target(it.name, str(it), options) for it in self._repositories(folder, 0) or [folder]]
        for target in found:
            if self._found.setdefault(target.slug, target).options != options:
                raise Refusal(f"{target.shown} is listed twice, with different options")

    def _repositories(self, folder: Path, depth: int) -> list[Path]:
        if os.path.exists(folder / ".git"):
            return [folder.resolve()]
        if depth == _FOLDER_DEPTH or not os.access(folder, os.R_OK) or not folder.is_dir():
            return []
        children = (it for it in sorted(folder.iterdir()) if os.path.isdir(it) and _may_hold_projects(it))
        below = {child: self._repositories(child, depth + 1) for child in children}
        found = [repository for repositories in below.values() for repository in repositories]
        if depth == 0 and found and work_tree_top(folder) and ".py\0" in run(folder, "ls-files", "-z"):
            return []  # a project in a repository's subfolder, whatever it has vendored
        if found:
            self.passed_over += [child for child, repositories in below.items() if not repositories]
        return found


def _may_hold_projects(folder: Path) -> bool:
    return not (folder.name.startswith(".") or is_tool_folder(folder) or os.path.exists(folder / ".batch"))


def _entries(line: str, start: Path) -> list[str]:
    """The places on one line of a list. A path may hold spaces, commas or `#` if it exists."""

    def bare(text: str) -> str:
        return text.strip().rstrip(",;").strip("\"'`<>")

    def exists(text: str) -> bool:
        return bool(text) and os.path.exists(start / os.path.expanduser(text))

    def is_place(text: str) -> bool:
        return exists(text) or is_url(text) or bool(_HOST_WITHOUT_SCHEME.match(text))

    if exists(line.strip()):
        return [line.strip()]
    text = _BULLET.sub("", _COMMENT.sub("", line).strip())
    if exists(bare(text)):
        return [bare(text)]
    parts = [bare(part) for part in re.split(r"[,;]\s+|\t+", text) if bare(part)]
    for separator in (r"\s+", ","):
        words = [bare(word) for part in parts for word in re.split(separator, part) if bare(word)]
        if not all(map(exists, parts)) and len(words) > len(parts) and all(map(is_place, words)):
            parts = words
    # What follows a URL is a remark. Left in a path, its credentials would be shown.
    return [next((bare(word) for word in part.split() if is_url(bare(word))), part) for part in parts]


def _options(table: dict[str, Any], file: Path) -> dict[str, Any]:
    own = {key: table.pop(key) for key in ("python", "verify") if key in table}
    if not isinstance(own.get("python", ""), str) or not isinstance(own.get("verify", True), bool):
        raise Refusal(f"{file}: python must be a string, and verify true or false")
    if python := own.get("python"):
        path = file.parent / os.path.expanduser(python)
        if "/" in python or path.exists():
            own["python"] = os.path.abspath(path)
    return settings.checked(table, file) | own

"""Which files make up a project, and reading them."""

import os
import re
import shutil
import stat
import subprocess
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from codemods.options import MAX_NOTEBOOK_BYTES, MAX_SOURCE_BYTES, SUFFIXES
from codemods.results import Problem
from migrate_ddp.errors import Refusal

HOOK_VARIABLES = ("GIT_DIR", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
"""Set inside a git hook or `git rebase --exec`. Left in place, they point git at the wrong repository."""

_PROJECT_MARKERS = (".git", "pyproject.toml", "setup.py", "setup.cfg")
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
_IN_ENVIRONMENT = re.compile(f"(.*/)({'|'.join(map(re.escape, _ENVIRONMENT_MARKERS))})(/|$)")
_SCRIPT_WITHOUT_SUFFIX = re.compile(r"((.*/)?(bin|scripts|tools)/)?[^./]+")
_TOOL_FOLDERS = frozenset(
    {".eggs", ".git", ".hg", ".ipynb_checkpoints", ".mypy_cache", ".nox", ".pytest_cache", ".ruff_cache"}
    | {".tox", "__pycache__", "dist-packages", "node_modules", "site-packages"}
)


@dataclass(frozen=True)
class Sources:
    """A project's files, by their paths below `root`."""

    root: Path
    files: dict[str, bytes]
    named: frozenset[str] | None = None
    """The files named on the command line, or None if a folder was named."""
    problems: tuple[Problem, ...] = ()


def read_projects(paths: Sequence[Path]) -> Iterator[Sources]:
    """Reads each folder as one project. A file is read together with the project that holds it."""
    projects: dict[Path, set[str] | None] = {}
    for path in paths:
        real = path.resolve()
        if not real.exists():
            raise Refusal(f"{path}: no such file or folder")
        if real.is_dir():
            projects[real] = None
        elif real.is_file() and real.name.endswith(SUFFIXES):
            if not real.is_relative_to(_project_of(path.parent.resolve() / path.name)):
                raise Refusal(
                    f"{path} is a link that leads out of its project. Name {real} if you mean that."
                )
            root = _project_of(real)
            if (named := projects.setdefault(root, set())) is not None:
                named.add(real.relative_to(root).as_posix())
        else:
            raise Refusal(f"{path} is not a kind of file that migrate-ddp reads ({', '.join(SUFFIXES)})")
    return (_read(root, named) for root, named in projects.items())


def require_disjoint(projects: Sequence[Sources]) -> None:
    """Refuses projects that share a file, since each would rewrite it differently."""
    owners: dict[Path, Path] = {}
    for sources in projects:
        for path in sources.named or sources.files:
            if (owner := owners.setdefault(sources.root / path, sources.root)) != sources.root:
                raise Refusal(f"the projects {owner} and {sources.root} overlap; name only one of them")


def work_tree_top(folder: Path) -> Path | None:
    return next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), None)


def is_tool_folder(folder: Path) -> bool:
    """Whether `folder` is a cache or a Python environment, and so holds none of the user's code."""
    return folder.name in _TOOL_FOLDERS or any(os.path.exists(folder / name) for name in _ENVIRONMENT_MARKERS)


def source_paths(paths: Collection[str]) -> list[str]:
    """Keeps the paths that may be source files, outside caches and Python environments."""
    environments = tuple({match[1] for match in map(_IN_ENVIRONMENT.match, paths) if match})
    return sorted(
        path
        for path in paths
        if (path.endswith(SUFFIXES) or _SCRIPT_WITHOUT_SUFFIX.fullmatch(path))
        and not path.startswith(environments)
        and _TOOL_FOLDERS.isdisjoint(path.split("/"))
    )


def without_other_files(files: dict[str, bytes]) -> dict[str, bytes]:
    """Drops the files that have neither a known suffix nor a Python shebang line."""
    is_python = re.compile(rb"#!.*python").match
    return {path: content for path, content in files.items() if path.endswith(SUFFIXES) or is_python(content)}


def read_limit(path: str) -> int:
    """How many bytes to read: one more than the codemods accept, so that they notice a larger file."""
    return (MAX_NOTEBOOK_BYTES if path.endswith(".ipynb") else MAX_SOURCE_BYTES) + 1


def _project_of(file: Path) -> Path:
    for folder in file.parents:
        if any((folder / marker).exists() for marker in _PROJECT_MARKERS):
            return folder
    return next((folder for folder in file.parents if not (folder / "__init__.py").exists()), file.parent)


def _read(root: Path, named: set[str] | None) -> Sources:
    files: dict[str, bytes] = {}
    problems: list[Problem] = []
    listed = source_paths(_listed_by_git(root) or _walked(root, problems))
    real = cache(os.path.realpath)
    for path in sorted({*listed, *(named or ())}):
        file = os.path.join(root, path)
        try:
            status = os.lstat(file)
            if stat.S_ISREG(status.st_mode) and real(folder := os.path.dirname(file)) == folder:
                with open(file, "rb") as stream:
                    files[path] = stream.read(min(status.st_size, read_limit(path)))
        except (FileNotFoundError, NotADirectoryError):
            continue  # git still lists a file that was deleted
        except OSError as error:
            problems.append(Problem(path, 0, f"cannot be read: {error.strerror}"))
    files = without_other_files(files)
    if not files and any(root.glob("*/.git")):
        raise Refusal(f"{root} holds repositories, and no code of its own. Name each, as in {root / '*'}")
    problems = [
        it
        for it in problems
        if not _SCRIPT_WITHOUT_SUFFIX.fullmatch(it.path) or os.path.isdir(root / it.path)
    ]
    if named is None:
        return Sources(root, files, None, tuple(problems))
    return Sources(root, files, frozenset(named), tuple(item for item in problems if item.path in named))


def _listed_by_git(root: Path) -> set[str]:
    """Lists the tracked and the unignored files. Empty outside a git repository."""
    if not work_tree_top(root) or not shutil.which("git"):
        return set()
    # Plain git, because importing GitPython takes longer than checking a small project.
    command = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z", "-co", "--exclude-standard"]
    variables = {name: value for name, value in os.environ.items() if name not in HOOK_VARIABLES}
    listing = subprocess.run(command, cwd=root, capture_output=True, env=variables | {"LC_ALL": "C"})
    if listing.returncode and b"not a git repository" not in listing.stderr:
        raise Refusal(f"git cannot list the files in {root}: {os.fsdecode(listing.stderr).strip()}")
    return set(os.fsdecode(listing.stdout).split("\0")) - {"", "./"}


def _walked(root: Path, problems: list[Problem]) -> set[str]:
    def note(error: OSError) -> None:
        path = Path(error.filename).relative_to(root).as_posix()
        problems.append(Problem(path, 0, f"cannot be read: {error.strerror}"))

    paths: set[str] = set()
    for name, children, files in os.walk(root, onerror=note):
        folder = Path(name)
        children[:] = [
            child
            for child in children
            if not is_tool_folder(folder / child) and not os.path.exists(folder / child / ".git")
        ]
        wanted = (file for file in files if file.endswith(SUFFIXES) or "." not in file)
        paths.update((folder / file).relative_to(root).as_posix() for file in wanted)
    return paths

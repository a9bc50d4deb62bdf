"""Links and copies of what a commit lacks and a run may need: data, built extensions, submodules."""

import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from migrate_ddp.project.discovery import is_tool_folder

# So that a folder of a million tiny files is turned down quickly.
_LEAST_BYTES_PER_FILE = 16_000
_MOST_LINKS = 20_000


def within_limit(top: Path, names: Iterable[str], limit: int) -> list[str]:
    """As many of these files and folders as fit into `limit` bytes, the smallest first."""
    chosen = []
    for size, name in sorted((_size(top / name, top, limit), name) for name in names):
        limit -= size
        if limit >= 0:
            chosen.append(name)
    return chosen


def copy(top: Path, name: str, into: Path) -> bool:
    """Copy a file or folder, but never over what is there. Returns whether all of it could be copied."""
    complete = True
    for source in _contents(top / name, top):
        target = Path(os.path.normpath(into / source.relative_to(top)))
        if os.path.lexists(target) or target.resolve() != target:
            continue
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if _links_within(source, top):
                target.symlink_to(into / source.resolve().relative_to(top))
            elif source.is_dir():
                target.mkdir()
            else:
                shutil.copy2(source, target)
        except OSError:
            complete = False
            with suppress(OSError):
                target.unlink()  # half a file is worse than none
    return complete


def mirror(source: Path, target: Path) -> set[str]:
    """Real folders of links, so that a run can clear them and add to them. Returns where the links lead."""
    pending, budget, roots = deque([(source, target)]), _MOST_LINKS, {os.path.realpath(source)}
    target.parent.mkdir(parents=True, exist_ok=True)
    while pending:
        source, target = pending.popleft()
        if os.path.islink(source) and source.exists():
            roots.add(os.path.realpath(source))
        can_list = source.is_dir() and os.access(source, os.R_OK | os.X_OK)
        names = os.listdir(source) if can_list else []
        if not os.path.lexists(target):
            if can_list and len(names) < budget:
                target.mkdir()
            elif source.suffix == ".py" and source.is_file() and os.access(source, os.R_OK):
                shutil.copy(source, target)  # code finds the project by its own real path
            else:
                target.symlink_to(source)
        if target.is_dir() and not target.is_symlink():
            budget -= len(names)
            pending += ((source / name, target / name) for name in names if name != ".git")
    return roots


def _size(path: Path, top: Path, limit: int) -> int:
    size = 0
    for item in _contents(path, top):
        size += max(os.path.getsize(item) if os.path.isfile(item) else 0, _LEAST_BYTES_PER_FILE)
        if size > limit:
            break
    return size


def _contents(path: Path, top: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """`path` and all below it. Links out of the checkout are followed; those within it are not."""
    if path.name == ".git":
        return
    if _links_within(path, top) or os.path.isfile(path):
        yield path
    elif os.path.isdir(path) and not is_tool_folder(path) and (real := os.path.realpath(path)) not in above:
        yield path
        for name in os.listdir(path) if os.access(path, os.R_OK | os.X_OK) else ():
            yield from _contents(path / name, top, above | {real})


def _links_within(path: Path, top: Path) -> bool:
    return os.path.islink(path) and os.path.exists(path) and path.resolve().is_relative_to(top)

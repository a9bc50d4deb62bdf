"""The batch's own clones of the repositories that were named by URL."""

import shutil
from pathlib import Path

from migrate_ddp.git import command as git_command
from migrate_ddp.git.repository import Repository, name_in


def up_to_date(url: str, parent: Path) -> Path:
    """A clone below `parent` that does not store the URL's credentials."""
    folder = parent / name_in(url)
    if folder.exists():
        _update(Repository(folder), url)
        return folder
    partial = parent / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    parent.mkdir(parents=True, exist_ok=True)
    try:
        git_command.run(parent, "clone", "--quiet", "--origin=origin", "--", url, str(partial))
        git_command.run(partial, "config", "remote.origin.url", git_command.without_credentials(url))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


def _update(clone: Repository, url: str) -> None:
    """Someone may be working in the clone, so only its first branch moves, and only forwards."""
    first = clone.git("for-each-ref", "--format=%(symref:lstrip=3)", "refs/remotes/origin/HEAD")
    if first in ("", clone.git("branch", "--show-current")):
        clone.git("fetch", "--quiet", "--no-auto-gc", "--", url, "HEAD")
        clone.git("merge", "--quiet", "--ff-only", "FETCH_HEAD")

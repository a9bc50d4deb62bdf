"""A throw-away copy of a commit, with the user's untracked data at its usual relative paths."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from migrate_ddp.errors import Refusal
from migrate_ddp.repository import LINK_MODE, SUBMODULE_MODE, Repository
from migrate_ddp.settings import Settings
from migrate_ddp.verify import untracked

_NEIGHBOUR = r"\.\./[A-Za-z0-9_][A-Za-z0-9_.-]*"


class Copy:
    """Always at the same path, so that runs agree on the names of files and tests."""

    def __init__(self, repository: Repository, settings: Settings, scratch: Path) -> None:
        self.repository, self.settings, self._scratch = repository, settings, scratch
        self.top = scratch / "copy" / repository.top.name
        self.project = self.top / repository.prefix
        self.left_out: set[str] = set()
        self.linked = {os.path.realpath(repository.top / name) for name in self._chosen_links}
        """The user's files and folders that the copy reaches through links."""

    def renew(self, commit: str, can_protect: bool) -> None:
        if self.top.exists():
            # Moved first: whatever a run made undeletable must not be in the next one's way.
            used = tempfile.mkdtemp(dir=self._scratch)
            shutil.rmtree(self.top.parent.replace(used), ignore_errors=True)
        top = self.repository.top
        self.repository.export(commit, self.top)
        for name in self._chosen_links:
            if not os.path.lexists(link := Path(os.path.normpath(self.top / name))):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(top / name)
        extras = (self._missing_from(commit) | self._neighbours(commit)) - set(self._chosen_links)
        small = untracked.within_limit(top, extras, self.settings.copy_limit_mb * 1_000_000)
        self.left_out |= {name for name in small if not untracked.copy(top, name, self.top)}
        for name in extras.difference(small):
            if can_protect:
                self.linked |= untracked.mirror(top / name, self.top / name)
            else:
                self.left_out.add(name)

    def _missing_from(self, commit: str) -> set[str]:
        names = {name.rstrip("/") for name in self.repository.listing("ls-files", "--others", "--directory")}
        for name, entry in self.repository.tree(commit).items():
            path = self.top / name
            if entry.mode == LINK_MODE and not Path(os.path.realpath(path)).is_relative_to(self.top):
                path.unlink()
                names.add(name)
            elif entry.mode == SUBMODULE_MODE:
                names.add(name)
        return names

    def _neighbours(self, commit: str) -> set[str]:
        """What lies beside the checkout and is named in it or in a command, as `../data` is."""
        text = f"{self.settings.run} {self.settings.test}"
        with suppress(Refusal):  # git's way to say that it found nothing
            text += " " + self.repository.git("grep", "-IhoE", "--no-color", _NEIGHBOUR, commit)
        top = self.repository.top
        names = set(re.findall(_NEIGHBOUR, text)) - {f"../{top.name}", f"../{self._scratch.name}"}
        return {name for name in names if (top / name).exists()}

    @cached_property
    def _chosen_links(self) -> list[str]:
        paths = (Path(os.path.normpath(self.settings.folder / name)) for name in self.settings.link)
        top = self.repository.top
        near = (path for path in paths if top.parent in path.parents and path != top and path.exists())
        return [os.path.relpath(path, top) for path in near]

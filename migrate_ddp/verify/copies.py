"""A throw-away copy of a commit, with the user's untracked data at its usual relative paths."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from migrate_ddp.errors import Refusal
from migrate_ddp.git.repository import LINK_MODE, SUBMODULE_MODE, Repository
from migrate_ddp.project import scratch as folders
from migrate_ddp.project.settings import Settings
from migrate_ddp.verify import untracked
from migrate_ddp.verify.machine import Equipment
from migrate_ddp.verify.protection import layer_in

_NEIGHBOUR = r"\.\./[A-Za-z0-9_][A-Za-z0-9_.-]*"
_TOOLS_OWN = {".git", "__pycache__", "wandb", "mlruns", ".neptune", ".cometml-runs", "swanlog"}


class Copy:
    """Always at the same path, so that runs agree on the names of files and tests."""

    def __init__(self, repository: Repository, settings: Settings, scratch: Path) -> None:
        self.repository, self.settings, self._scratch = repository, settings, scratch
        self.top = scratch / "copy" / repository.top.name
        self.project = self.top / repository.prefix
        self.left_out: set[str] = set()
        self.linked = {os.path.realpath(repository.top / name) for name in self._chosen_links}
        """The user's files and folders that the copy reaches through links."""

    def renew(self, commit: str, equipment: Equipment) -> None:
        """Untracked files are linked. They are copied only where a run could not write to them otherwise."""
        for used in filter(Path.exists, (self.top.parent, layer_in(self._scratch).parent)):
            # Moved first: whatever a run made undeletable must not be in the next one's way.
            folders.remove(used.replace(tempfile.mkdtemp(dir=self._scratch)))
        top = self.repository.top
        self.repository.export(commit, self.top)
        for name in self._chosen_links:
            if not os.path.lexists(link := Path(os.path.normpath(self.top / name))):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(top / name)
        extras = (self._missing_from(commit) | self._neighbours(commit)) - set(self._chosen_links)
        limit = 0 if equipment.has_layer else self.settings.copy_limit_mb * 1_000_000
        small = untracked.within_limit(top, extras, limit)
        self.left_out |= {name for name in small if not untracked.copy(top, name, self.top)}
        for name in extras.difference(small):
            if equipment.protection:
                self.linked |= untracked.mirror(top / name, self.top / name)
            else:
                self.left_out.add(name)

    def written_since(self, nanoseconds: float) -> Iterator[tuple[str, Path]]:
        """The name in the project of each file that the latest run wrote, and where it lies now."""

        def files(path: Path, name: Path) -> Iterator[tuple[str, Path]]:
            if path.is_symlink():
                # What was written through a link is in the layer, under the path that the link leads to.
                changed = Path(f"{layer_in(self._scratch)}{os.path.realpath(path)}")
                if path == name and not changed.is_symlink():
                    yield from files(changed, name)
            elif os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK):
                for entry in set(os.listdir(path)) - _TOOLS_OWN:
                    yield from files(path / entry, name / entry)
            elif os.path.isfile(path) and path.stat().st_ctime_ns >= nanoseconds:
                yield os.path.relpath(name, self.project), path

        return files(self.top.parent, self.top.parent)

    def keep_written_since(self, nanoseconds: float) -> Path:
        """A folder for `restore`. Hard links make it cheap, however large the checkpoints are."""
        kept = Path(tempfile.mkdtemp(dir=self._scratch))
        for name, path in self.written_since(nanoseconds):
            target = kept / os.path.relpath(self.project / name, self.top.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):
                os.link(path, target)
        return kept

    def restore(self, kept: Path) -> None:
        """Puts an earlier run's files back, but never through a link, which would lead to the user's own."""
        for file in filter(Path.is_file, kept.rglob("*")):
            target = self.top.parent / file.relative_to(kept)
            if target.parent.resolve() == target.parent:
                with suppress(OSError):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.unlink(missing_ok=True)
                    shutil.copy2(file, target)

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

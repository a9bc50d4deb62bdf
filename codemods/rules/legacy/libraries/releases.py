"""Which release of a library the project runs on."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from codemods.analysis.inference.project import Project

Version = tuple[int, int]
_METADATA = re.compile(r"([\w.]+)-(\d+)\.(\d+).*\.(dist|egg)-info")


def is_reached(project: Project, release: str) -> bool:
    """Whether the installed library is in a range such as `NumPy 2.0` or `NumPy 1.24 until 2.0`.

    A library that is not installed is assumed to be the latest release.
    """
    first, *end = ((int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d+)", release))
    installed = _version(project, release)
    return not end if installed is None else first <= installed and all(installed < it for it in end)


def unsafe_reason(project: Project, release: str) -> str:
    """Why a fix that needs a new release is unsafe, as a clause. Empty if the installed release is known."""
    if _version(project, release):
        return ""
    library = release.split()[0]
    return (
        f", which fails on an old {library}; {library} was not found, so name your environment with --python"
    )


def _version(project: Project, release: str) -> Version | None:
    return _installed(project.options.libraries).get(release.split()[0].lower().replace("-", "_"))


@cache
def _installed(folders: tuple[Path, ...]) -> dict[str, Version]:
    found: dict[str, Version] = {}
    for folder in folders:
        if python := re.fullmatch(r"python(\d)\.(\d+)t?", folder.parent.name):
            found.setdefault("python", (int(python[1]), int(python[2])))
        with suppress(OSError):
            for match in filter(None, (_METADATA.fullmatch(path.name) for path in folder.iterdir())):
                found.setdefault(match[1].lower(), (int(match[2]), int(match[3])))
    return found

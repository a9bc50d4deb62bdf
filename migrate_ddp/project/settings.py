"""Settings: the defaults, then `[tool.migrate-ddp]`, then the command line."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from migrate_ddp.errors import Refusal

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
STRATEGIES = ("auto", "exact", "sharded")
PERMISSIONS = ("network", "allow_unprotected")
"""Given on the command line alone, so that a repository cannot grant them to itself."""


@dataclass(frozen=True)
class Settings:
    folder: Path
    """Where the settings were read; the paths in them start here."""
    version: int = VERSION
    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    unsafe_fixes: bool = False
    single_gpu: bool = False
    strategy: str = "auto"
    branch: str = "migrate-ddp"
    gpus: int = 2
    test: str = ""
    run: str = ""
    own_path: str | None = None
    patch: str = ""
    steps: int = 20
    shorten: bool = True
    launcher: str = ""
    timeout: int = 1800
    copy_limit_mb: int = 2000
    link: tuple[str, ...] = ()
    network: bool = False
    allow_unprotected: bool = False

    @property
    def patch_file(self) -> Path | None:
        return self.folder / self.patch if self.patch else None

    def excludes(self, file: Path) -> bool:
        parts = file.relative_to(self.folder).parts
        paths = ["/".join(parts[: end + 1]) for end in range(len(parts))]
        return any(
            fnmatchcase(candidate, pattern.removeprefix("./").strip("/"))
            for pattern in self.exclude
            for candidate in (paths if "/" in pattern.rstrip("/") else parts)
        )


def load(project: Path, overrides: Mapping[str, Any]) -> Settings:
    """The settings of the nearest pyproject.toml that has some, up to the top of the repository."""
    settings = Settings(project)
    for folder in (project, *project.parents):
        file = folder / "pyproject.toml"
        if (table := _table(file)) is not None:
            settings = Settings(folder, **checked(table, file))
            break
        if (folder / ".git").exists():
            break
    return replace(settings, **{name: value for name, value in overrides.items() if value not in (None, ())})


def _table(file: Path) -> Any:
    if not file.is_file() or b"migrate-ddp" not in file.read_bytes():
        return None
    return parse_toml(file).get("tool", {}).get("migrate-ddp")


def parse_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_bytes().decode("utf-8-sig"))
    except ValueError as error:
        raise Refusal(f"{file} is not valid TOML: {error}") from error


def checked(table: Any, file: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise Refusal(f"{file}: tool.migrate-ddp must be a table")
    if isinstance(version := table.get("version"), int) and version > VERSION:
        raise Refusal(f"{file}: these settings have version {version} and need a newer migrate-ddp")
    stored = (field for field in fields(Settings)[1:] if field.name not in PERMISSIONS)
    defaults = {field.name.replace("_", "-"): field.default for field in stored}
    for key, value in table.items():
        if key not in defaults:
            raise Refusal(f"{file}: {key!r} is not a setting; the settings are {', '.join(defaults)}")
        if key == "strategy" and value not in STRATEGIES:
            raise Refusal(f"{file}: strategy must be one of {', '.join(STRATEGIES)}, not {value!r}")
        if expected := _unmet_type(value, defaults[key]):
            raise Refusal(f"{file}: {key} must be {expected}, not {value!r}")
    return {
        key.replace("-", "_"): tuple(value) if isinstance(value, list) else value
        for key, value in table.items()
    }


def _unmet_type(value: object, default: object) -> str:
    if isinstance(default, tuple):
        fits = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return "" if fits else "a list of strings"
    if isinstance(default, bool):
        return "" if isinstance(value, bool) else "true or false"
    if isinstance(default, int):
        return "" if type(value) is int and value > 0 else "a positive whole number"
    return "" if isinstance(value, str) else "a string"

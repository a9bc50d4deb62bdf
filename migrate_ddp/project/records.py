"""What the tool remembers between runs, as versioned JSON files."""

import json
from pathlib import Path
from typing import Any

from migrate_ddp.errors import Refusal

VERSION = 1


def read(file: Path) -> dict[str, Any]:
    """Returns an empty record if the file does not exist."""
    if not file.exists():
        return {}
    try:
        record = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise Refusal(f"{file} is damaged ({error}). Mend it or delete it.") from error
    if record.pop("version", None) != VERSION:
        raise Refusal(f"{file} was written by another version of migrate-ddp")
    return record


def write(file: Path, record: dict[str, Any]) -> None:
    """Writes atomically, so a run that is killed leaves the old record or the new one."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = file.with_suffix(".partial")
    temporary.write_text(json.dumps({"version": VERSION} | record, indent=2) + "\n")
    temporary.replace(file)

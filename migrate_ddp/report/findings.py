"""The findings of `check` in the forms that programs read."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

from codemods.results import Finding, Note, Problem
from codemods.rules import RULES
from codemods.rules.base import Rule

VERSION = 1

_SARIF_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_FIX_ADVICE = {
    "safe": " Fix it with: migrate-ddp fix",
    "unsafe": " To see the unsafe fix: migrate-ddp diff --unsafe-fixes",
    None: "",
}


def as_json(findings: Sequence[Finding]) -> str:
    return json.dumps([{"version": VERSION} | asdict(finding) for finding in findings], indent=2) + "\n"


def as_annotations(findings: Sequence[Finding], problems: Sequence[Problem]) -> str:
    """Workflow commands, which GitHub Actions shows beside the lines of a pull request."""
    lines = [_command(it, it.message, file=it.path, line=it.line, title="migrate-ddp") for it in problems]
    for it in findings:
        place: dict[str, str | int] = {"file": it.path, "line": it.line, "col": _column(it)}
        lines.append(
            _command(it, it.message + _FIX_ADVICE[it.fix], **place, title=f"migrate-ddp ({it.rule})")
        )
    return "".join(lines)


def _column(item: Finding | Problem) -> int:
    """0 if there is none. In a notebook, a column is one of the cell and not of the file."""
    return item.column if isinstance(item, Finding) and not item.path.endswith(".ipynb") else 0


def _command(item: Finding | Problem, message: str, **properties: str | int) -> str:
    def escaped(text: str, characters: str) -> str:
        return re.sub(f"[%\r\n{characters}]", lambda match: f"%{ord(match[0]):02X}", text)

    listed = ",".join(f"{name}={escaped(str(value), ':,')}" for name, value in properties.items() if value)
    return f"::{'notice' if isinstance(item, Note) else 'error'} {listed}::{escaped(message, '')}\n"


def as_sarif(findings: Sequence[Finding], problems: Sequence[Problem], root: Path) -> str:
    """SARIF 2.1.0. Relative paths start at `root`."""
    from importlib.metadata import version  # slow to load

    driver = {
        "name": "migrate-ddp",
        "version": version("migrate-ddp"),
        "rules": [_descriptor(rule) for rule in RULES.values()],
    }
    run = {
        "tool": {"driver": driver},
        "originalUriBaseIds": {"SRCROOT": {"uri": root.as_uri().rstrip("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "invocations": [
            {
                "executionSuccessful": all(isinstance(it, Note) for it in problems),
                "toolExecutionNotifications": list(map(_error, problems)),
            }
        ],
        "results": [{"ruleId": it.rule, **_error(it), "properties": {"fix": it.fix}} for it in findings],
    }
    return json.dumps({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _descriptor(rule: Rule) -> dict[str, Any]:
    return {
        "id": rule.name,
        "shortDescription": {"text": rule.title},
        "fullDescription": {"text": " ".join(rule.finds.split())},
        "help": {"text": " ".join(f"{rule.why} {rule.remedy}".split()), "markdown": rule.page()},
        "properties": {"tags": [rule.group]},
    }


def _without_placeholders(text: str) -> str:
    """In a message, SARIF reads `{0}` as an argument and `[text](1)` as a link."""
    return re.sub(r"\[([^][]*)\](?=\()", r"\\[\1\\]", text).replace("{", "{{").replace("}", "}}")


def _error(item: Finding | Problem) -> dict[str, Any]:
    if Path(item.path).is_absolute():
        artifact = {"uri": Path(item.path).as_uri()}
    else:
        artifact = {"uri": quote(item.path, errors="surrogateescape"), "uriBaseId": "SRCROOT"}
    location: dict[str, Any] = {"artifactLocation": artifact}
    if item.line:
        location["region"] = {"startLine": item.line}
    if column := _column(item):
        location["region"]["startColumn"] = column
    return {
        "level": "note" if isinstance(item, Note) else "error",
        "message": {"text": _without_placeholders(item.message)},
        "locations": [{"physicalLocation": location}],
    }

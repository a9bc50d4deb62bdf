"""The report in Markdown."""

import re

from migrate_ddp.report.model import Report
from migrate_ddp.report.outline import Entry, sections

_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#@$]")


def title(report: Report) -> str:
    if report.launch_commands:
        return "Train on several GPUs with DistributedDataParallel"
    return "Make the model safe to run on several GPUs"


def render(report: Report) -> str:
    blocks = ["# migrate-ddp report\n\n"]
    for section in sections(report):
        blocks.append(f"## {_text(section.title)}\n\n")
        blocks += [_entry(entry) for entry in section.entries]
        if section.commands:
            commands = "\n".join(section.commands)
            fence = _longer_than_any_backticks(commands) + "``"
            blocks.append(f"{fence}sh\n{commands}\n{fence}\n\n")
    return "".join(blocks).rstrip() + "\n"


def _entry(entry: Entry) -> str:
    words = [f"- **{entry.label}**" if entry.label else "", _code(entry.subject), _text(entry.text)]
    return " ".join(filter(None, words)) + "\n\n"


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _code(text: str) -> str:
    fence, padding = _longer_than_any_backticks(text), " " * ("`" in text)
    return text and f"{fence}{padding}{' '.join(text.splitlines())}{padding}{fence}"


def _longer_than_any_backticks(text: str) -> str:
    return max(re.findall("`+", text), default="", key=len) + "`"

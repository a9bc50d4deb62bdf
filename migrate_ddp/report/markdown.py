"""The report in Markdown, as the description of a pull request."""

import re
import shlex
from collections.abc import Iterator, Sequence

from migrate_ddp.report import outline
from migrate_ddp.report.outline import Entry
from migrate_ddp.results import Change, Report
from migrate_ddp.wording import count, some

_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$]")
_MENTION = re.compile(r"[@#](?=\w)")
_SECTION_LIMIT = 16_000
"""Characters. GitHub refuses a description of more than 65,536."""


def render(report: Report) -> str:
    blocks = [f"# {_title(report)}", *_lead(report)]
    left = outline.left_by_hand(report)
    blocks += [f"## {left.title}", *_within_limit([_entry(entry) for entry in left.entries])]
    if report.branch:
        checks = outline.checks(report.verification)
        blocks += [f"## {checks.title}", *_within_limit([_entry(it) for it in checks.entries])]
    if report.strategy:
        strategy = outline.strategy(report.strategy)
        blocks += [f"## {strategy.title}", *_within_limit([_entry(it) for it in strategy.entries])]
    if report.changes:
        blocks += ["## Changes", *_within_limit([_change(change) for change in report.changes])]
    if report.launch_commands:
        advice = "The old commands still work. For one process on each GPU, followed by your usual arguments:"
        blocks += ["## Launching", advice, _commands(report.launch_commands[:50])]
    if notes := outline.notes(report).entries:
        blocks += ["## Notes", *_within_limit([_entry(entry) for entry in notes])]
    return re.sub(r"(?m)^(- .*\n)\n(?=- )", r"\1", "\n\n".join(blocks) + "\n")


def _title(report: Report) -> str:
    if report.training_scripts:
        return "Train with DistributedDataParallel"
    return "Make the code safe to run on several GPUs" if report.changes else "migrate-ddp report"


def _lead(report: Report) -> list[str]:
    if not report.branch:
        return ["migrate-ddp found nothing to rewrite."]
    fixed = count(sum(len(change.fixed) for change in report.changes), "finding")
    files = count(len({path for change in report.changes for path in change.files}), "file")
    done = (
        f"fixed {fixed} in {files}"
        if report.changes
        else f"compared {_code(report.branch)} with {report.base[:12]}"
    )
    lead = outline.lead(report)
    return [
        f"Verification: **{report.verification.verdict}**. migrate-ddp {done}.",
        *_within_limit([_entry(entry) for entry in lead.entries]),
        *([_commands([_without_local_paths(report)])] if lead.commands else []),
    ]


def _without_local_paths(report: Report) -> str:
    """The report's next command for the readers of a pull request, who have other folders."""
    words = ["." if word == report.project else word for word in shlex.split(report.next_command)]
    for option, placeholder in (("--python", "ENVIRONMENT"), ("--patch", "FILE")):
        if option in words:
            words[words.index(option) + 1] = placeholder
    return shlex.join(words)


def _commands(commands: Sequence[str]) -> str:
    text = "\n".join(commands)
    fence = _longer_than_any_backticks(text) + "``"
    return f"{fence}sh\n{text}\n{fence}"


def _change(change: Change) -> str:
    unsafe = sum(finding.fix == "unsafe" for finding in change.fixed)
    safety = f"**{unsafe} unsafe**, which can change results" if unsafe else "safe"
    where = some([_code(path) for path in change.files], 3)
    facts = f"{count(len(change.fixed), 'finding')} of {_code(change.rule)}, {safety}, in {where}"
    return f"- **{_text(change.title)}** ({change.commit[:12]}): {facts}. {_text(change.why)}"


def _within_limit(blocks: Sequence[str]) -> Iterator[str]:
    size = 0
    for number, block in enumerate(blocks):
        if (size := size + len(block) + 2) > _SECTION_LIMIT:
            yield f"{len(blocks) - number} more are in the HTML report."
            return
        yield block


def _entry(entry: Entry) -> str:
    label = "- [ ]" if entry.label == "to do" else entry.label and f"- **{entry.label}**"
    return " ".join(filter(None, [label, _code(entry.subject), _text(entry.text)]))


def _text(text: str) -> str:
    """Code in backticks stays code. The rest can neither format, link to an issue nor notify anyone."""
    parts = re.split(r"(?<!`)`([^`]+)`(?!`)", " ".join(text.split()))
    parts[::2] = [_MENTION.sub(r"\g<0>&#8203;", _MARKUP.sub(r"\\\g<0>", part)) for part in parts[::2]]
    parts[1::2] = map(_code, parts[1::2])
    return "".join(parts)


def _code(text: str) -> str:
    fence, padding = _longer_than_any_backticks(text), " " * ("`" in text)
    return text and f"{fence}{padding}{' '.join(text.splitlines())}{padding}{fence}"


def _longer_than_any_backticks(text: str) -> str:
    return max(re.findall("`+", text), default="", key=len) + "`"

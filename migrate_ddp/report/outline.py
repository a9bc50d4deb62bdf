"""What a report says and in which order, for the forms that people read."""

import shlex
from dataclasses import dataclass
from typing import Literal

from codemods.results import Finding, Problem
from migrate_ddp.report.model import ComparedTest, Report, Verification
from migrate_ddp.report.wording import count, description, place, some

Tone = Literal["good", "doubtful", "bad", "plain"]

_TONES: dict[str, Tone] = {"passed": "good", "fixed": "good", "failed": "bad", "broken": "bad"}


@dataclass(frozen=True)
class Entry:
    """A sentence, or with a `label` an item of a list. `subject` is a place or a name in the user's code."""

    text: str = ""
    label: str = ""
    subject: str = ""
    tone: Tone = "plain"


@dataclass(frozen=True)
class Section:
    title: str
    entries: tuple[Entry, ...]
    commands: tuple[str, ...] = ()
    tone: Tone = "plain"


def sections(report: Report) -> list[Section]:
    found = [_left_by_hand(report)]
    if report.branch:
        found += [_verification(report.verification), _branch(report, report.branch)]
    else:
        found.append(Section("No branch", (Entry("There was nothing to rewrite, so nothing was run."),)))
    if report.launch_commands:
        advice = Entry("Start training like this, followed by your usual arguments:")
        found.append(Section("New launch command", (advice,), report.launch_commands))
    if report.notes:
        found.append(Section("Notes", tuple(Entry(note) for note in report.notes)))
    return found


def _left_by_hand(report: Report) -> Section:
    items: list[Finding | Problem] = [*report.problems, *report.remaining]
    entries = [
        *(_test(test) for test in report.failing_tests),
        *(Entry(description(item), "to do", place(item), "doubtful") for item in items),
    ]
    if any(finding.fix == "unsafe" for finding in report.remaining):
        entries.append(Entry("Unsafe fixes are shown by: migrate-ddp diff --unsafe-fixes"))
    return Section("Left to do by hand", tuple(entries) or (Entry("Nothing."),))


def _verification(verification: Verification) -> Section:
    entries = []
    if machine := verification.machine:
        gpus = count(machine.gpus, f"{machine.kind} GPU") + " (emulated on the CPU)" * (
            machine.kind != "real"
        )
        entries.append(Entry(f"Ran {verification.test_command} on {gpus}, with torch {machine.torch}."))
    for evidence in verification.evidence:
        entries.append(
            Entry(f"{evidence.name}: {evidence.summary}", evidence.verdict, "", _tone(evidence.verdict))
        )
        entries += [Entry(gap, "not verified", tone="doubtful") for gap in evidence.gaps]
    entries += [_test(test) for test in verification.tests if test.effect in ("fixed", "flaky")]
    return Section(f"Verification: {verification.verdict}", tuple(entries), tone=_tone(verification.verdict))


def _test(test: ComparedTest) -> Entry:
    if test.effect == "fixed":
        text = f"failed before: {test.error_before}"
    else:
        text = test.error_after or f"{test.before} before, {test.after} after"
    return Entry(text, test.effect, test.name, _tone(test.effect))


def _branch(report: Report, branch: str) -> Section:
    entries = [
        Entry(f"{change.title} ({some(change.files, 3)})", change.commit[:7]) for change in report.changes
    ]
    entries.append(Entry(f"Your checkout was not touched. In {report.project}:"))
    name = shlex.quote(branch)
    commands = (f"git diff {report.base[:12]} {name} --", f"git switch {name}")
    return Section(f"Branch {branch}", tuple(entries), commands)


def _tone(word: str) -> Tone:
    return _TONES.get(word, "doubtful")

"""What a report says and in which order, for the forms that people read."""

import os
import re
import shlex
from dataclasses import dataclass
from typing import Literal

from codemods.results import Finding, Problem
from migrate_ddp.results import (
    ComparedTest,
    Difference,
    Machine,
    Report,
    Start,
    Strategy,
    Training,
    Verification,
)
from migrate_ddp.wording import count, description, place, some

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
    found = [lead(report), left_by_hand(report)]
    if report.branch:
        found += [checks(report.verification), _branch(report, report.branch)]
    if report.strategy:
        found.append(strategy(report.strategy))
    if report.launch_commands:
        hint = Entry("Start training like this, followed by your usual arguments:")
        found.append(Section("New launch command", (hint,), report.launch_commands))
    if others := tuple(it for it in report.verify_commands if it != report.next_command):
        hint = Entry("To show that it trains as before, put your own arguments in place of ARGS:")
        found.append(Section("Compare the training", (hint,), others))
    if (section := notes(report)).entries:
        found.append(section)
    return found


def notes(report: Report) -> Section:
    left = (Entry(note.message, "out of scope", place(note)) for note in report.out_of_scope)
    return Section("Notes", (*map(Entry, report.notes), *left))


def start_failure(start: Start) -> str:
    if start.effect == "broken":
        before = f"stopped with {start.error_before}" if start.error_before else "did not"
        return f"`{start.command}` fails with {start.error_after}. The original {before}."
    is_missing = start.error_after.startswith("ModuleNotFoundError") and not start.missing_packages
    hint = " Install what is missing, or name the project's interpreter with --python." * is_missing
    return f"It crashes at import, as the original does: {start.error_after}.{hint}"


def missing_packages(report: Report) -> str:
    names = ", ".join(f"`{name}`" for name in report.missing_packages)
    return names and f"The scripts import {names}. Install that, or name another interpreter with --python."


def left_by_hand(report: Report) -> Section:
    items: list[Finding | Problem] = [*report.problems, *report.remaining]
    entries = [
        *(Entry(text, "not installed", tone="bad") for text in [missing_packages(report)] if text),
        *(_test(test) for test in report.failing_tests),
        *(Entry(start_failure(it), it.effect, it.path, tone(it.effect)) for it in report.failing_starts),
        *(Entry(description(item), "to do", place(item), "doubtful") for item in items),
    ]
    if any(finding.fix == "unsafe" for finding in report.remaining):
        entries.append(Entry("To see each unsafe fix, and accept or drop it: migrate-ddp review"))
    return Section("Left to do by hand", tuple(entries) or (Entry("Nothing."),))


def lead(report: Report) -> Section:
    """The verdict, the main reason for it, and the command that would improve it."""
    result = report.verification
    if not report.branch:
        return Section("No branch", (Entry("There was nothing to rewrite, so nothing was run."),))
    texts = [main_reason(result), conditions(result), advice(report)]
    entries = tuple(map(Entry, filter(None, texts)))
    commands = (report.next_command,) if report.next_command else ()
    return Section(f"Verification: {result.verdict}", entries, commands, tone(result.verdict))


def main_reason(result: Verification) -> str:
    """What the failed check found, or else the first that did not pass, or else the first."""
    first = min(result.evidence, key=lambda it: (it.verdict != "failed", it.verdict == "passed"))
    differences = result.training.differences if result.training and first.name == "training" else ()
    details = [*(f"{it.subject}: {it.detail}".removeprefix(": ") for it in differences), *first.gaps]
    # The rest of a comparison's summary is under "Checks", but why there was none is all in the summary.
    summary = first.summary if first.verdict == "not verified" else re.split(r"(?<=\.) ", first.summary)[0]
    return " ".join([f"{first.name.capitalize()}: {summary}", *details[:1]])


def conditions(result: Verification) -> str:
    """What the verdict rests on, other than the user's own GPUs, code and data."""
    if not (machine := result.machine):
        return ""
    gpus = count(machine.gpus, f"{machine.kind} GPU") + " (emulated on the CPU)" * (machine.kind != "real")
    text = f"It ran on {gpus}, with torch {machine.torch}."
    if result.training and result.training.stand_ins:
        text += " Random stand-ins replaced missing data or weights."
    if machine.patch:
        text += (
            f" Both sides had the patch {os.path.basename(machine.patch)}, which the branch does not hold."
        )
    return text


def advice(report: Report) -> str:
    """What goes before the report's `next_command`."""
    if not report.next_command:
        return ""
    if report.verification.verdict == "failed":
        return "Commit a fix to the branch, and verify again:"
    if "ARGS" in report.next_command:
        return "To improve the verdict, put your own arguments in place of ARGS:"
    training = report.verification.training
    if training is None:
        return "To get a verdict on the training, supply what is missing and run:"
    if training.stand_ins:
        return "To improve the verdict, run this with your data in place:"
    return "To improve the verdict, run this, with any option that a gap names:"


def checks(result: Verification) -> Section:
    entries = []
    if result.machine:
        commands = [result.training.command_after if result.training else "", result.test_command]
        what = " and ".join(filter(None, commands))
        entries.append(Entry(f"Ran {what}. " * bool(what) + protection(result.machine)))
    for evidence in result.evidence:
        entries.append(
            Entry(f"{evidence.name}: {evidence.summary}", evidence.verdict, "", tone(evidence.verdict))
        )
        entries += _details(evidence.name, result)
        entries += [Entry(gap, "not verified", tone="doubtful") for gap in evidence.gaps]
    return Section("Checks", tuple(entries))


def training_facts(training: Training) -> list[Entry]:
    """Where the command and the data came from, and how far the comparison got."""
    reached = (
        f"{count(len(training.steps), 'step')}, {count(training.evaluation_calls, 'evaluation call')} "
        f"and {count(training.checkpoints, 'saved checkpoint')}."
    )
    if training.converted_lines and not training.lines_not_run:
        reached += " Every converted line in the files that it imports ran."
    facts = {
        "command": training.command_source
        and f"`{training.command_before}`, from {training.command_source}.",
        "stand-ins": "; ".join(training.stand_ins) + "." * bool(training.stand_ins),
        "covered": "" if training.differences else reached,
        "resuming": training.resuming,
    }
    return [Entry(text, label) for label, text in facts.items() if text]


def protection(machine: Machine) -> str:
    files = {
        "namespaces": "What the runs wrote was thrown away.",
        "landlock": "The runs could write only to their copy of the project and to a temporary folder.",
        None: "Nothing kept the runs from changing your files.",
    }
    network = "They could reach the network." if machine.network else "They had no network (see --network)."
    return f"{files[machine.protection]} {network}"


def strategy(chosen: Strategy) -> Section:
    return Section(f"Strategy: {chosen.name}", tuple(map(Entry, chosen.reasons)))


def step_time(result: Verification) -> str:
    training, machine = result.training, result.machine
    if not (training and machine and training.seconds_before and training.seconds_after):
        return ""
    before, after = (f"{1000 * it:,.1f} ms" for it in (training.seconds_before, training.seconds_after))
    if machine.kind == "virtual":
        return f"{before} before, {after} after. The GPUs were virtual, so this says nothing about real ones."
    return f"{before} before, {after} after, with TF32, cuDNN's benchmark and torch.compile off."


def _details(check: str, result: Verification) -> list[Entry]:
    if check == "tests":
        return [_test(test) for test in result.tests if test.effect in ("fixed", "flaky", "still failing")]
    if check == "probes":
        return [
            Entry(it.summary, it.verdict, f"{it.path}::{it.name}", tone(it.verdict)) for it in result.probes
        ]
    if check == "training" and result.training:
        held = Entry(f"{'; '.join(result.training.held_fixed)}.", "held fixed")
        crash = [Entry(error, "the original crashes")] if (error := result.training.original_error) else []
        timed = [Entry(text, "step time")] if (text := step_time(result)) else []
        differences = map(_difference, result.training.differences)
        return [*crash, *differences, *training_facts(result.training), held, *timed]
    return []


def _difference(difference: Difference) -> Entry:
    label = difference.kind + (f", step {difference.step}" if difference.step else "")
    cause = f" Likely cause: {difference.cause}" if difference.cause else ""
    return Entry(difference.detail + cause, label, difference.subject, "bad")


def _test(test: ComparedTest) -> Entry:
    if test.effect == "fixed":
        text = f"failed before: {test.error_before}"
    else:
        text = test.error_after or f"{test.before} before, {test.after} after"
    return Entry(text, test.effect, test.name, tone(test.effect))


def _branch(report: Report, branch: str) -> Section:
    entries = [
        Entry(f"{change.title} ({some(change.files, 3)})", change.commit[:7]) for change in report.changes
    ]
    untouched = "" if report.checked_out else "Your checkout was not touched. "
    entries.append(Entry(f"{untouched}In {report.project}:"))
    name = shlex.quote(branch)
    commands = (f"git diff {report.base[:12]} {name} --", f"git switch {name}")
    return Section(f"Branch {branch}", tuple(entries), commands)


def tone(word: str) -> Tone:
    return _TONES.get(word, "doubtful")

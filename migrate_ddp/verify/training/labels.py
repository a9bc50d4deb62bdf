"""Says in a verdict what the tool supplied itself: the command, the data or the weights."""

from dataclasses import replace

from migrate_ddp.results import Evidence, Training
from migrate_ddp.verify.training.conversion import is_by_tool
from migrate_ddp.verify.training.finding.candidates import Candidate
from migrate_ddp.verify.training.finding.search import Found
from migrate_ddp.verify.training.reference import Reference
from migrate_ddp.wording import count, some


def untrained(candidate: Candidate, reason: str) -> Evidence:
    command = f"The command was `{candidate.run}`, from {candidate.source}."
    return Evidence("training", "not verified", f"{reason} {command}")


def with_stand_ins(evidence: Evidence, training: Training, original: Reference) -> tuple[Evidence, Training]:
    stand_ins = tuple(dict.fromkeys(event["what"] for event in original.trace.all("stand-in")))
    if not stand_ins:
        return evidence, training
    summary = f"On stand-ins: {evidence.summary} Both sides used {some(stand_ins, 3)}."
    return replace(evidence, summary=summary), replace(training, stand_ins=stand_ins)


def as_found(
    evidence: Evidence, training: Training, found: Found, original: Reference, commit: str
) -> tuple[Evidence, Training]:
    """A difference fails the branch only if the guessed command cannot be its cause."""
    assert found.runner
    steps, source = original.trace.all("stopped") and found.runner.steps, found.candidate.source
    cuts = (*training.shortened, *([count(steps, "step")] if steps else []))
    training = replace(training, command_source=source, shortened=cuts)
    evidence = replace(evidence, summary=f"{evidence.summary} The command is from {source}.")
    if evidence.verdict != "failed":
        return evidence, training
    if not is_by_tool(found.runner, commit):
        doubt = "The branch was made by hand, and may need other arguments than the original."
    elif original.on_one_device and not original.request.one_device and "GPUs" in training.reference:
        doubt = "The original never split a batch between GPUs. It may need an argument for that."
    else:
        return evidence, training
    summary = f"{doubt} So it proves nothing that the runs differ. The command is from {source}."
    return replace(evidence, verdict="not verified", summary=summary), training

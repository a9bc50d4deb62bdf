"""How much a comparison proves."""

from collections.abc import Iterator

from migrate_ddp.results import REPAIRED, Evidence, Training
from migrate_ddp.verify.training import batches
from migrate_ddp.verify.training.command import Command, torchrun
from migrate_ddp.verify.training.outcome import Outcome
from migrate_ddp.verify.training.reference import Reference
from migrate_ddp.wording import count


def evidence(outcome: Outcome, reference: Reference) -> Evidence:
    steps, run = outcome.steps, outcome.branch.run
    files = tuple(sorted(run.executed))
    if differences := outcome.differences:
        at = f" at step {differences[0].step}" if differences[0].step else ""
        at = " on resuming" if differences[0].kind == "resume" else at
        return Evidence("training", "failed", f"The branch departs{at} from {reference.name}.", files=files)
    gaps = (*_limits(outcome, reference), *outcome.gaps)
    only_evaluates = not outcome.original.first.steps and outcome.branch.finished
    if run.shadowed or outcome.draws_depend_on_gpus or not (steps.agreeing or only_evaluates):
        return Evidence("training", "not verified", f"Nothing could be compared with {reference.name}.", gaps)
    if only_evaluates:
        summary = f"The script trains nothing. Its model's outputs match {reference.name}."
    else:
        closeness = f"to within {steps.drift:.1g}" if steps.drift else "exactly"
        summary = f"The branch matches {reference.name} over {count(steps.agreeing, 'step')}."
        summary += f" The gradients agree {closeness}."
    if cuts := outcome.original.shortened:
        summary += f" Both runs were shortened to {', '.join(cuts)}."
    return Evidence("training", "partly verified" if gaps else "passed", summary, gaps, files)


def _limits(outcome: Outcome, reference: Reference) -> Iterator[str]:
    if reference.is_repaired:
        yield REPAIRED
    if len(outcome.branch.ranks) == 1:
        yield "The script was not converted, so the branch ran without torchrun."
    if outcome.branch.is_for_one_gpu:
        if not outcome.branch.all("split"):
            yield "No batch was split: every rank ran the whole model on all of it, which gains nothing."
    elif reference.on_one_device and not reference.request.one_device:
        yield "The original never split a batch between GPUs. It may need an argument for that."
    if outcome.draws_depend_on_gpus:
        yield "The model draws random numbers, which differ between one GPU and several."
    if outcome.request.without_dropout:
        yield "Dropout was switched off on both sides, since one GPU draws other masks than several."
    if step := outcome.steps.too_noisy_at:
        yield f"From step {step} on the original differs as much from itself, by rounding or by chance."
    for path, other in outcome.branch.run.shadowed.items():
        yield f"The run used {other} instead of the branch's {path}."


def training(outcome: Outcome, reference: Reference, command: Command) -> Training:
    ranks = len(outcome.branch.ranks)
    return Training(
        command_before=command.as_typed(["python"]),
        command_after=command.as_typed(torchrun(ranks, command.call) if ranks > 1 else ["python"]),
        reference=reference.name,
        steps=tuple(outcome.steps.curve),
        differences=outcome.differences,
        held_fixed=tuple(_held_fixed(outcome)),
        script=command.script,
        original_error=reference.original_error,
        seconds_before=reference.trace.step_seconds,
        seconds_after=outcome.step_seconds,
        shortened=outcome.original.shortened,
        evaluation_calls=sum(
            not it["training"] for calls in outcome.original.first.calls[1:] for it in calls
        ),
        checkpoints=len(outcome.original.all("save")),
        sharded_at=batches.sharded_places(outcome.original, outcome.branch),
    )


def _held_fixed(outcome: Outcome) -> Iterator[str]:
    yield "the seeds that the script leaves open"
    if outcome.branch.all("sampler"):
        yield "the order of DistributedSampler, set to the original's"
    if outcome.request.pinned:
        yield "the random numbers of each sample and each replica"
    if outcome.request.same_draws:
        yield "a model's dropout masks and noise, alike for all samples (no dropout in fused layers)"
    if outcome.request.sharded and outcome.original.all("noise"):
        yield "the noise that the loop draws for a batch"
    if outcome.original.all("chunked"):
        yield "BatchNorm, which the one GPU applied to each chunk of a batch as several would"

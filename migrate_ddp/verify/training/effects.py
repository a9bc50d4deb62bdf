"""Compares what two runs printed, wrote and evaluated."""

import re
from collections import Counter
from dataclasses import dataclass, field

from migrate_ddp.results import Difference, DifferenceKind
from migrate_ddp.verify.training import batches, binaries, tables, texts
from migrate_ddp.verify.training.binaries import Binary
from migrate_ddp.verify.training.traces import Trace
from migrate_ddp.wording import count, some

_ONCE = "Only rank 0 should do this."
_PART = "It holds one rank's samples, or the ranks' results in another order."
_NOT_COMPARED = re.compile(r"tfevents|\block\.mdb$")  # TensorBoard's times, LMDB's process numbers


@dataclass
class Effects:
    certain: list[Difference] = field(default_factory=list)
    """Differences that no noise explains, such as a file that several ranks write."""
    doubtful: list[Difference] = field(default_factory=list)
    """Differences that two runs of the original may also have."""
    figures: list[Difference] = field(default_factory=list)
    """Losses, accuracies and the like in the output or in a file."""
    gaps: list[str] = field(default_factory=list)


def compare(original: Trace, branch: Trace, precision: float | None) -> Effects:
    """Figures are compared to the relative `precision`, or not at all if it is None."""
    effects = Effects()
    _check_ranks(original, branch, effects)
    pairs = _check_names(original, branch, effects)
    printed = "", "".join(original.first.printed), "".join(branch.first.printed)
    contents = [(name, original.files[name], branch.files[twin]) for name, twin in pairs]
    checkpoints = {original.relative(it["path"]) for it in original.all("save")}
    for name, expected, found in [printed, *contents]:
        if isinstance(expected, str) and isinstance(found, str):
            _check_lines(name, expected, found, effects)
            if precision is not None:
                _check_figures(
                    name, expected, found, precision, batches.is_sharded(original, branch), effects
                )
            if name and precision and (detail := tables.first_difference(name, expected, found, precision)):
                effects.figures.append(Difference("file", 0, name, detail, _PART))
        elif name not in checkpoints and not _NOT_COMPARED.search(name):
            _check_binary(name, expected, found, precision, effects)
    _check_evaluation(original, branch, precision, effects)
    if outside := sorted({it["path"] for it in branch.all("save") if not it["path"].startswith(branch.root)}):
        effects.gaps.append(f"The runs shared {some(outside, 2)}, which lies outside their copies.")
    return effects


def _check_evaluation(original: Trace, branch: Trace, precision: float | None, effects: Effects) -> None:
    for step in range(len(original.first.calls)):
        if wrong := batches.different_sample_count(original, branch, step + 1):
            cause = "DistributedSampler pads the set to a multiple of the ranks, or evaluation is skipped."
            effects.doubtful.append(Difference("batch", step, *wrong, cause))
            return
        if precision and (model := batches.different_outputs(original, branch, step + 1, precision)):
            cause = "It is evaluated in another mode, on other data, or with other weights or buffers."
            effects.doubtful.append(
                Difference("output", step, model, "Its outputs in evaluation differ.", cause)
            )
            return


def _check_ranks(original: Trace, branch: Trace, effects: Effects) -> None:
    expected = texts.patterns("".join(original.first.printed))
    warnings = texts.patterns("\n".join(event["text"] for event in branch.all("library warning")))
    expected = Counter({line: n for line, n in expected.items() if not any(it in line for it in warnings)})
    for phase, late in enumerate((False, True)):
        printed = [texts.patterns(rank.printed[phase]) for rank in branch.ranks]
        total = sum((texts.patterns("".join(rank.printed)) for rank in branch.ranks), Counter())
        lines = [
            it for it in expected if sum(it in rank for rank in printed) > 1 and total[it] > expected[it]
        ]
        written = Counter(
            name
            for rank in branch.ranks
            for name in {branch.relative(it["path"]) for it in rank.all("write") if it["late"] == late}
        )
        files = [name for name, ranks in written.items() if ranks > 1 and name in branch.files]
        if late:
            effects.certain += [
                Difference("output", 0, it, "Several ranks print this line.", _ONCE) for it in lines[:1]
            ]
            effects.certain += [
                Difference("file", 0, it, "Several ranks write it.", _ONCE) for it in files[:3]
            ]
        else:
            effects.gaps += [f'Several ranks print "{it}" before training.' for it in lines[:1]]
            effects.gaps += [f"Several ranks write {some(files, 3)} before training."] * bool(files)
    # The gradients cannot show this, since every rank was handed the original's order.
    seeds = [[(it["size"], it["seed"]) for it in rank.all("shuffle")] for rank in branch.ranks]
    if any(len(set(shuffle)) > 1 for shuffle in zip(*seeds, strict=False)):
        detail = "The ranks shuffle with different seeds, so their shards overlap."
        cause = "DistributedSampler needs the same seed and the same epoch on every rank."
        effects.certain.append(Difference("batch", 0, "", detail, cause))
    if _share_draws(branch) and not _share_draws(original):
        detail = "The ranks draw the same random numbers for different samples."
        cause = "They have the same seed, so their augmentations repeat each other. Add the rank to the seed."
        effects.certain.append(Difference("batch", 0, "", detail, cause))


def _share_draws(trace: Trace) -> bool:
    fetches = {(event["draws"], event["samples"]) for event in trace.all("fetch")}
    return len({draws for draws, _ in fetches}) < len(fetches)


def _check_names(original: Trace, branch: Trace, effects: Effects) -> list[tuple[str, str]]:
    """Returns the files that correspond."""
    kinds: dict[str, tuple[list[str], list[str]]] = {}
    for side, trace in enumerate((original, branch)):
        for name in sorted(trace.files):
            kinds.setdefault(texts.kind_of_file(name), ([], []))[side].append(name)
    pairs: list[tuple[str, str]] = []
    for kind, (expected, found) in kinds.items():
        if len(expected) == len(found):
            pairs += zip(expected, found, strict=True)
        elif expected:
            detail = f"The branch wrote {count(len(found), 'such file')}, and the original {len(expected)}."
            more = "Every rank writes its own, perhaps into a folder that is named after the time."
            cause = more if len(found) > len(expected) else "It is written under another name, or not at all."
            effects.doubtful.append(Difference("file", 0, kind, detail, cause))
    if new := [name for expected, found in kinds.values() if not expected for name in found]:
        effects.gaps.append(f"Only the branch wrote {some(new, 3)}.")
    return pairs


def _check_lines(name: str, expected: str, found: str, effects: Effects) -> None:
    before, after = texts.patterns(expected), texts.patterns(found)
    fewer, more = sorted((before, after), key=Counter.total)
    changed = [line for line in more - fewer if line in before]
    if name and changed and more.total() > fewer.total():
        detail = f'It has {after[changed[0]]} lines like "{changed[0][:100]}", and had {before[changed[0]]}.'
        effects.doubtful.append(Difference("file", 0, name, detail, _ONCE if more is after else _PART))


def _check_binary(
    name: str, expected: str | Binary, found: str | Binary, precision: float | None, effects: Effects
) -> None:
    if isinstance(expected, str) or isinstance(found, str):
        effects.doubtful.append(Difference("file", 0, name, "It is text or empty on one side alone.", _PART))
    elif detail := binaries.fault(expected, found):
        cause = _ONCE if found.filled > expected.filled else _PART
        effects.doubtful.append(Difference("file", 0, name, detail, cause))
    elif expected.digest == found.digest:
        return
    elif precision and (detail := binaries.other_values(expected, found, precision)):
        effects.figures.append(Difference("file", 0, name, detail, _PART))
    elif not expected.is_understood:
        gap = f"{texts.kind_of_file(name)} has other bytes, in a format whose values cannot be compared."
        effects.gaps += [gap] * (gap not in effects.gaps)


def _check_figures(
    name: str, expected: str, found: str, precision: float, sharded: bool, effects: Effects
) -> None:
    before, after = (texts.metrics(texts.labelled(name, text)) for text in (expected, found))
    unmatched = [labels for labels in before if len(before[labels]) != len(after.get(labels, ()))]
    effects.gaps += [
        f'The lines with "{it}" in {name or "the output"} cannot be paired.' for it in unmatched[:1]
    ]
    differing = [
        (old, new)
        for labels in before
        if labels not in unmatched
        for old, new in zip(before[labels], after[labels], strict=True)
        if not old.is_close_to(new, precision)
    ]
    # In the textbook, rank 0 logs the training loss of its own shard.
    wrong = [(old, new) for old, new in differing if not sharded or old.is_held_out]
    kind: DifferenceKind = "file" if name else "output"
    for old, new in wrong[:1]:
        detail = f'It has "{new.line}" where the original has "{old.line}".'
        cause = "The figure covers one rank's samples, or is combined wrongly."
        effects.figures.append(Difference(kind, 0, name or old.label, detail, cause))
    if differing and not wrong:
        effects.gaps.append(
            f"The {differing[0][0].label} in {name or 'the output'} is that of one rank's samples."
        )

"""Runs the probes on both commits, and judges each class."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from codemods.results import Finding
from migrate_ddp.project import analysis
from migrate_ddp.results import Evidence, Probe, Status, Verdict
from migrate_ddp.verify.distances import Sketches, distance, is_finite, length
from migrate_ddp.verify.probes.targets import Target
from migrate_ddp.verify.process import json_lines
from migrate_ddp.verify.sandbox import Sandbox
from migrate_ddp.verify.testing.outcomes import Outcome
from migrate_ddp.wording import some

Result = dict[str, Any]
"""The answer of `migrate_ddp_watch.probes` for one class at one commit."""

_CLOSE = 1e-4
_CLOSE_BETWEEN_CALLS = 1e-3


def record_calls(sandbox: Sandbox, targets: Sequence[Target]) -> None:
    """Makes every later run record the arguments with which these classes are built and called."""
    _folder(sandbox).mkdir()
    names = sorted({name for target in targets for _, name in target.builders})
    sandbox.variables["MIGRATE_DDP_CALLS"] = json.dumps({"folder": str(_folder(sandbox)), "names": names})


def _folder(sandbox: Sandbox) -> Path:
    return sandbox.scratch / "probes"


def verify_by_probes(
    sandbox: Sandbox, base: str, commit: str, targets: Sequence[Target], defaults: dict[str, Any]
) -> tuple[Evidence, tuple[Probe, ...]]:
    if obstacle := sandbox.obstacle():
        return Evidence("probes", "not verified", obstacle), ()
    del sandbox.variables["MIGRATE_DDP_CALLS"]
    before = _run(sandbox, base, "before", targets, defaults, [{}] * len(targets))
    after = _run(sandbox, commit, "after", targets, defaults, before)
    probes = tuple(
        _judged(target, old, new, partial(_has_unsafe_fix, target, sandbox, base, commit))
        for target, old, new in zip(targets, before, after, strict=True)
    )
    verdicts = Counter(probe.verdict for probe in probes)
    verdict: Verdict = "failed" if "failed" in verdicts else "partly verified"
    if len(verdicts) == 1:
        verdict = probes[0].verdict
    tally = ", ".join(f"{number} {name}" for name, number in verdicts.items())
    files = tuple(sorted({path for result in after for path in result.get("files", ())}))
    return Evidence("probes", verdict, f"of the changed module classes, {tally}.", files=files), probes


def _run(
    sandbox: Sandbox,
    commit: str,
    side: str,
    targets: Sequence[Target],
    defaults: dict[str, Any],
    earlier: Sequence[Result],
) -> list[Result]:
    request, answers = _folder(sandbox) / f"{side}.json", _folder(sandbox) / f"{side}.jsonl"
    orders = [
        asdict(target) | {"changed": target.changed[side], "recipe": result.get("recipe")}
        for target, result in zip(targets, earlier, strict=True)
    ]
    request.write_text(json.dumps({"targets": orders, "defaults": defaults, "answers": str(answers)}))
    answers.touch()
    with sandbox.progress(f"Probing the changed modules {side} the rewrite"):
        variables = {"MIGRATE_DDP_PROBES": str(request), "TORCHDYNAMO_DISABLE": "1"}
        run = sandbox.run(commit, "python -m migrate_ddp_watch.probes", f"probes-{side}.log", (), variables)
    found = {it["index"]: _checked(it) for it in json_lines(answers.read_bytes())}
    ending = "ran out of time" if run.exit.status is None else f"ended early: {run.exit.last_line}"
    return [found.get(index, {"unbuilt": f"The probes {ending}"}) for index in range(len(targets))]


def _checked(result: Result) -> Result:
    """Sets the outputs to None if two calls differ, and adds an error if a replica's outputs differ."""
    if "outputs" not in result:
        return result
    if _first_difference(result["outputs"], result["repeat"], _CLOSE_BETWEEN_CALLS):
        return result | {"outputs": None}
    on_each = result.get("on_first_gpu", {}), result.get("on_replica", {})
    if name := _first_difference(*on_each, _CLOSE_BETWEEN_CALLS):
        return result | {"replica_error": f"{name} differs between a replica and one device, with no error."}
    return result


def _first_difference(old: Sketches, new: Sketches, precision: float) -> str:
    largest = max(map(length, old.values()), default=0)
    for name in {**old, **new}:
        if distance(old.get(name), new.get(name)) > precision * (length(old.get(name)) + largest / 100):
            return name
    return ""


def _judged(target: Target, before: Result, after: Result, has_unsafe_fix: Callable[[], bool]) -> Probe:
    verdict, summary = _verdict(target, before, after, has_unsafe_fix)
    source = after.get("built_from", "")
    return Probe(target.name, target.path, verdict, summary, _status(before), _status(after), source)


def _verdict(
    target: Target, before: Result, after: Result, has_unsafe_fix: Callable[[], bool]
) -> tuple[Verdict, str]:
    if "unbuilt" in after:
        return "not verified", after["unbuilt"]
    if Outcome("failed", after["error"]).needs_ranks:
        return "not verified", f"It now needs several ranks: {after['error']}"
    if after["error"]:
        return "failed", f"It no longer runs on one device: {after['error']}"
    doubts = []
    if "unbuilt" in before:
        doubts.append(f"The original could not be run for comparison. {before['unbuilt']}")
    elif change := _change_on_one_device(before, after):
        if not has_unsafe_fix():
            return "failed", change
        doubts.append(f"{change} The branch has an unsafe fix here, which may explain that.")
    elif None in (before["outputs"], after["outputs"]):
        doubts.append("Its outputs change from call to call, and were not compared.")
    elif not after["outputs"]:
        doubts.append("It returns no tensor that could be compared.")
    elif not all(map(is_finite, after["outputs"].values())):
        doubts.append("Some of its outputs or gradients are not finite, and were not compared.")
    if error := after["replica_error"]:
        if _status(before) == "passed":
            return "failed", f"It worked on a replica before, and now fails: {error}"
        # If the class ran only on the CPU, the guessed arguments may be at fault, not the class.
        is_real = after["recipe"]["device"] != ["cpu"] or "and the replica on" in error
        verdict: Verdict = "failed" if is_real and not target.only_legacy else "partly verified"
        return verdict, f"It still fails on a replica: {error}"
    where = "with the DataParallel that it holds" if after["holds_wrapper"] else "on a replica"
    same = "" if doubts else ", with the same outputs, gradients and checkpoint keys on one device"
    sentences = [f"It works {where}{same}.", f"Built from {after['built_from']}.", *doubts]
    if after["missed"]:
        sentences.append(f"The probe did not reach line {some([str(line) for line in after['missed']])}.")
    if before.get("replica_error"):
        sentences.append(f"Before: {before['replica_error']}")
    return "partly verified" if doubts or after["missed"] else "passed", " ".join(sentences)


def _status(result: Result) -> Status:
    return (
        "not run"
        if "unbuilt" in result
        else "failed"
        if result["error"] or result["replica_error"]
        else "passed"
    )


def _change_on_one_device(before: Result, after: Result) -> str:
    """Describes how the rewrite changed the class on one device, or returns ""."""
    for what, title in (("keys", "checkpoint keys"), ("parameters", "parameters()")):
        if before[what] != after[what]:
            lost = [name for name in before[what] if name not in after[what]]
            added = [name for name in after[what] if name not in before[what]]
            news = [f"{verb} {some(names, 3)}" for verb, names in (("lose", lost), ("gain", added)) if names]
            return f"Its {title} {' and '.join(news) or 'come in another order'}."
    old, new = before["outputs"], after["outputs"]
    name = "" if old is None or new is None else _first_difference(old, new, _CLOSE)
    return name and f"On one device {name} has changed."


def _has_unsafe_fix(target: Target, sandbox: Sandbox, base: str, commit: str) -> bool:
    """Whether the class had a fault with an unsafe fix, which the branch no longer has."""

    def unsafe_findings(revision: str) -> list[Finding]:
        result = analysis.check(sandbox.repository.sources(revision), sandbox.settings, sandbox.interpreter)
        return [it for it in result.findings if it.fix == "unsafe" and it.path == target.path]

    before, (first, last) = unsafe_findings(base), target.lines
    fixed = Counter(it.rule for it in before) - Counter(it.rule for it in unsafe_findings(commit))
    return any(it.rule in fixed and first <= it.line <= last for it in before)

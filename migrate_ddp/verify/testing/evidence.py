"""Turns the comparison of two test runs into a verdict."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from migrate_ddp.results import ComparedTest, Effect, Evidence, Verdict
from migrate_ddp.verify.sandbox import Run
from migrate_ddp.wording import count


def of_tests(
    tests: Sequence[ComparedTest], run: Run, changed: Sequence[str], out_of_time: Sequence[str], timeout: int
) -> Evidence:
    effects = Counter(test.effect for test in tests)
    reasons_for_no_verdict = _why_it_proves_nothing(tests, run, changed)
    gaps = [f"The run {side} the rewrite was stopped after {timeout} s (--timeout)." for side in out_of_time]
    if inconclusive := effects["still failing"] + effects["flaky"] + effects["not compared"]:
        gaps.append(f"{count(inconclusive, 'test')} gave no evidence either way.")
    verdict: Verdict = "partly verified" if gaps else "passed"
    if reasons_for_no_verdict:
        verdict = "not verified"
    if effects["broken"]:
        verdict = "failed"
    return Evidence(
        "tests", verdict, _tally(tests), (*reasons_for_no_verdict, *gaps), tuple(sorted(run.executed))
    )


def _why_it_proves_nothing(tests: Sequence[ComparedTest], run: Run, changed: Sequence[str]) -> list[str]:
    if not tests:
        return ["No tests were collected."]
    if all(test.after == "skipped" for test in tests):
        return ["Every test was skipped."]
    if not any(test.after == "passed" for test in tests):
        return ["No test passed."]
    reasons = [
        f"The tests ran {other} instead of the branch's {path}." for path, other in run.shadowed.items()
    ]
    if run.executed.isdisjoint(changed):
        reasons.append("No test ran any of the changed files.")
    if len(run.devices) < 2:
        reasons.append("No test used a second GPU.")
    return reasons


def _tally(tests: Sequence[ComparedTest]) -> str:
    effects = Counter(test.effect for test in tests)
    parts = [
        f"{effects[effect]} {effect}" for effect in get_args(Effect) if effects[effect] or effect == "broken"
    ]
    skipped = sum(test.effect == "unchanged" and test.after == "skipped" for test in tests)
    return ", ".join(parts) + (f" ({skipped} of them skipped)." if skipped else ".") if tests else "none ran."

"""Reports models whose output under DataParallel differs from their output on the whole batch."""

import json
from collections.abc import Iterator
from pathlib import Path

from migrate_ddp.results import Evidence
from migrate_ddp.verify.sandbox import Sandbox
from migrate_ddp.wording import some


def compare_calls(sandbox: Sandbox) -> None:
    """Makes every later run on virtual GPUs do this comparison, once for each line that calls a wrapper."""
    _folder(sandbox).mkdir()
    sandbox.variables["MIGRATE_DDP_WHOLE_BATCH"] = str(_folder(sandbox))


def _folder(sandbox: Sandbox) -> Path:
    return sandbox.scratch / "whole-batch"


def whole_batch_evidence(sandbox: Sandbox, commit: str) -> Iterator[Evidence]:
    """Yields evidence only if a model differed. Agreement says nothing about the branch."""
    answers = (path.read_bytes() for path in _folder(sandbox).iterdir())
    return _judged([json.loads(answer) for answer in answers if answer.endswith(b"}")], commit)


def _judged(calls: list[dict[str, str]], commit: str) -> Iterator[Evidence]:
    own = [call for call in calls if call["commit"] == commit]
    fixed = {call["model"] for call in own} - {call["model"] for call in own if call["difference"]}
    wrong = [call for call in calls if call["difference"] and call["model"] not in fixed]
    # Show the original's line numbers, unless only the branch reached the call.
    earlier = {call["model"] for call in wrong if call not in own}
    shown = [call for call in wrong if call not in own or call["model"] not in earlier]
    gaps = {
        f"{call['place']}{' on the branch' * (call in own)}: of {call['model']} behind DataParallel, "
        f"{call['difference']}."
        for call in shown
    }
    if gaps:
        models = some(sorted({call["model"] for call in shown}))
        already = ", and did so in the original" * bool(earlier)
        summary = (
            f"{models} computes something else on chunks than on the whole batch{already}. Look for an input "
            "that is not split with the batch, or for samples that are compared in `forward`."
        )
        yield Evidence("whole batch", "partly verified", summary, tuple(sorted(gaps)))

"""Whether a branch converts the script of a comparison, and who converted it."""

import re

from migrate_ddp.verify.training.runs import Runner

_DISTRIBUTED = re.compile(rb"init_process_group|DistributedDataParallel\(|LOCAL_RANK|\bAccelerator\(")


def is_by_tool(runner: Runner, commit: str) -> bool:
    script = runner.sandbox.repository.sources(commit).files.get(runner.command.script, b"")
    return b"ddp_support" in script and bool(re.search(rb"\bsetup\(", script))


def count_ranks(runner: Runner, base: str, commit: str) -> int:
    """A script that was not converted still runs as one process."""
    repository, settings = runner.sandbox.repository, runner.sandbox.settings
    before, after = (repository.sources(it).files for it in (base, commit))
    is_by_hand = any(
        len(_DISTRIBUTED.findall(content)) > len(_DISTRIBUTED.findall(before.get(path, b"")))
        for path, content in after.items()
        if not path.endswith("ddp_support.py")
    )
    return settings.gpus if is_by_hand or settings.own_path is not None or is_by_tool(runner, commit) else 1

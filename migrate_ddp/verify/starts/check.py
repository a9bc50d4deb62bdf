"""Runs the imports and the starts on both commits, and judges each."""

import json
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from posixpath import basename
from typing import Any

from migrate_ddp.results import START, Evidence, Start, StartEffect, Verdict
from migrate_ddp.verify.process import json_lines
from migrate_ddp.verify.repairs import with_legacy_fixes
from migrate_ddp.verify.sandbox import Sandbox
from migrate_ddp.verify.starts import packages
from migrate_ddp.verify.starts.ways import Way, Ways
from migrate_ddp.verify.testing.outcomes import Outcome
from migrate_ddp.verify.training.command import torchrun
from migrate_ddp.wording import count

Answer = dict[str, Any]
"""How `migrate_ddp_watch.starting` saw one try end."""
Tries = list[tuple[Way, Answer]]

SECONDS = 90
"""A script that runs this long without an error counts as started."""
_WHEN = {"before": "before the rewrite", "after": "after the rewrite", "repaired": "with the legacy fixes"}
_NOT_RUN: Answer = {"error": "it was not reached before the run ended", "is_missing": True}


@dataclass(frozen=True)
class _Target:
    path: str
    ways: Sequence[Way]
    run_name: str
    """`__main__` for a converted script. Any other file is only imported."""


def verify_by_starting(
    sandbox: Sandbox, base: str, commit: str, entry_points: Sequence[str], trained: str
) -> tuple[Evidence | None, tuple[Start, ...], dict[str, Way]]:
    """Also returns the way in which each script was started. `trained` ran under torchrun already."""
    repository = sandbox.repository
    ways, old = Ways(repository.sources(commit), sandbox.settings.run), repository.sources(base).files
    changed = [
        path for path in repository.changed_files(base, commit) if path in old and path.endswith(".py")
    ]
    targets = [
        _Target(path, ways.to_start(path, will_try=True), "__main__") for path in entry_points if path in old
    ]
    for path in changed:
        module = ways.project.module(path)
        targets += [_Target(path, it, "") for it in ways.to_import(module)] if module else []
        if path not in entry_points and not (module and ways.loading.tops[module]):
            targets.append(_Target(path, ways.to_start(path, will_try=True), "imported"))
    if not targets:
        return None, (), {}
    if obstacle := sandbox.obstacle(least_gpus=1):
        return Evidence(START, "not verified", obstacle), (), {}

    runner = _Runner(sandbox, ways, changed)
    before = runner.in_one_process(base, "before", targets)
    targets = [replace(target, ways=[way]) for target, (way, _) in zip(targets, before, strict=True)]
    after = runner.in_one_process(commit, "after", targets)
    before = _past_legacy_errors(runner, base, commit, targets, before, after)
    scripts = {target.path: target.ways[0] for target in targets if target.run_name == "__main__"}
    on_ranks = runner.on_ranks(commit, {path: way for path, way in scripts.items() if path != trained})
    starts = []
    for target, (way, old_answer), (_, answer) in zip(targets, before, after, strict=True):
        is_script = target.run_name == "__main__"
        # A migration by hand need not run without torchrun.
        if "error" not in old_answer and Outcome("failed", answer.get("error", "")).needs_ranks:
            if not is_script:
                continue
            answer = {}
        command = way.command(["python"]) if target.run_name else " ".join(way.target)
        start = _judged(target, command, old_answer, answer)
        if is_script and target.path in on_ranks and start.effect in ("works", "stops"):
            command = way.command(torchrun(sandbox.settings.gpus, sandbox.settings.run))
            start = _judged(target, command, old_answer, on_ranks[target.path])
        starts.append(start)
    starts = _with_missing_packages(sandbox, ways, commit, starts)
    return _evidence(starts, len(scripts)) if starts else None, tuple(starts), scripts


def _past_legacy_errors(
    runner: "_Runner", base: str, commit: str, targets: Sequence[_Target], before: Tries, after: Tries
) -> Tries:
    """A legacy fix may uncover an older error. So such files are compared with the fixed original."""
    further = {
        number: target
        for number, (target, (_, old), (_, new)) in enumerate(zip(targets, before, after, strict=True))
        if "error" in old and _judged(target, "", old, new).effect == "broken"
    }
    if not further or (repaired := with_legacy_fixes(runner.sandbox, base, commit)) == base:
        return before
    again = dict(zip(further, runner.in_one_process(repaired, "repaired", [*further.values()]), strict=True))
    return [
        again[number] if number in again and "error" in again[number][1] else it
        for number, it in enumerate(before)
    ]


def _with_missing_packages(sandbox: Sandbox, ways: Ways, commit: str, starts: list[Start]) -> list[Start]:
    needs = {it: packages.required(ways.project, it.path) for it in starts if it.effect == "crashes"}
    lacking = packages.missing(sandbox, commit, set().union(*needs.values())) if needs else set()
    return [replace(it, missing_packages=tuple(sorted(lacking & needs.get(it, set())))) for it in starts]


def _judged(target: _Target, command: str, before: Answer, after: Answer) -> Start:
    old, new = before.get("error", ""), after.get("error", "")
    if after.get("is_late") and not before.get("is_late") and before.get("seconds", SECONDS) < SECONDS / 4:
        new = f"It hangs: it did not get as far in {SECONDS} s."
    # A file that did not compile may now get further, and meet an error that was there all along.
    is_other = old.partition(":")[0] not in (new.partition(":")[0], "SyntaxError", "TabError")
    is_comparable = not (before.get("is_missing") or after.get("is_missing"))
    effect: StartEffect = "works"
    if new and is_comparable and (is_other or ("ddp_support" in new and "ddp_support" not in old)):
        effect = "broken"
    elif new:
        effect = "crashes" if target.run_name == "__main__" and after.get("at_import") else "stops"
    return Start(target.path, command, effect, old, new)


def _evidence(starts: Sequence[Start], scripts: int) -> Evidence:
    effects = [start.effect for start in starts]
    tried = [
        count(number, noun)
        for number, noun in ((scripts, "script"), (len(starts) - scripts, "import"))
        if number
    ]
    works, broken = effects.count("works"), effects.count("broken")
    summary = f"of {' and '.join(tried)}, {works} without an error and {broken} broken."
    gaps = (
        f"`{it.command}` also stops in the original: {it.error_after}"
        for it in starts
        if it.effect == "stops"
    )
    verdict: Verdict = "partly verified" if "works" in effects else "not verified"
    verdict = "failed" if "broken" in effects else "passed" if set(effects) == {"works"} else verdict
    return Evidence(START, verdict, summary, tuple(gaps))


class _Runner:
    def __init__(self, sandbox: Sandbox, ways: Ways, changed: Sequence[str]) -> None:
        self.sandbox, self._ways = sandbox, ways
        self._folder = Path(tempfile.mkdtemp(dir=sandbox.scratch))
        # An installed copy of an unchanged package, such as a vendored library, hides nothing of the branch.
        installed = [
            basename(top)
            for top in ways.loading.installed
            if top and any(path.startswith((f"{top}/", f"{top}.")) for path in changed)
        ]
        self._request = {"project": str(sandbox.copy.project), "packages": installed, "seconds": SECONDS}

    def in_one_process(self, commit: str, side: str, targets: Sequence[_Target]) -> Tries:
        """For each target, the way that got furthest and how it ended."""
        project, file = self._ways.project, self._folder / side
        loaded = project.loaded_from(project.module(it.path) for it in targets)
        needs_torch = any(re.search(r"(import|from) torch", module.text) for module in loaded)
        file.write_text(
            json.dumps(self._request | {"needs_torch": needs_torch, "targets": list(map(asdict, targets))})
        )
        command = shlex.join(["python", "-m", "migrate_ddp_watch.starting", str(file)])
        with self.sandbox.progress(f"Importing and starting the changed files {_WHEN[side]}"):
            self.sandbox.run(commit, command, f"start-{side}.log", (), {}, with_roots=False)
        found = []
        for number, target in enumerate(targets):
            answers = (_answers(Path(f"{file}-{number}-{index}")) for index in range(len(target.ways)))
            tries = [(way, it[0]) for way, it in zip(target.ways, answers, strict=True) if it]
            found.append(min(tries, key=lambda it: self._badness(*it), default=(target.ways[0], _NOT_RUN)))
        return found

    def _badness(self, way: Way, answer: Answer) -> tuple[bool, ...]:
        """Ranks a way by how early it failed. Not finding the project's own modules is worst."""
        missing = re.search(
            r"No module named '(\w+)|relative import|not the project's own", answer.get("error", "")
        )
        names = {name for children in self._ways.project.imports.children.values() for name in children}
        lacks_own = bool(missing and (missing[1] is None or missing[1] in names))
        at_import = bool(answer.get("at_import"))
        return "error" in answer, at_import, lacks_own, at_import and not way.roots

    def on_ranks(self, commit: str, scripts: dict[str, Way]) -> dict[str, Answer]:
        sandbox, found = self.sandbox, {}
        for number, (path, way) in enumerate(scripts.items(), 1):
            file, log = self._folder / f"ranks-{number}", f"start-torchrun-{number}.log"
            variables = {"MIGRATE_DDP_START": json.dumps(self._request), "MIGRATE_DDP_ANSWERS": str(file)}
            with sandbox.progress(f"Starting {path} under torchrun"):
                command = way.uninstalled().command(sandbox.torchrun)
                run = sandbox.run(commit, command, log, (), variables, with_roots=False)
            answers = sorted(_answers(file), key=lambda it: ("error" not in it, not it["is_late"]))
            found[path] = answers[0] if answers else {}
            if run.exit.status != 0 and "error" not in found[path]:
                said = re.search("ddp_support: .*", (sandbox.logs / log).read_text(errors="replace"))
                error = f"SystemExit: {said[0] if said else 'a rank failed'} (see {log})"
                found[path] = _NOT_RUN if run.exit.status is None else {"error": error}
        return found


def _answers(file: Path) -> list[Answer]:
    return json_lines(file.read_bytes()) if file.exists() else []

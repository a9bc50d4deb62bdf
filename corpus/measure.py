"""`python corpus/measure.py FOLDER [LIST]` measures the conversion on the repositories in LIST.

LIST is public.tsv, the default, or recent.tsv. FOLDER holds one checkout for each, named OWNER+NAME.
They are only read, and none of their code runs.
It exits with 1 if a checkout is missing or a rewrite did harm.
"""

import ast
import csv
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from codemods import engine
from codemods.analysis.inference.project import SUPPORT_FILE, Project
from codemods.analysis.source.syntax import enclosing, function_of, last_name, within
from codemods.options import Options
from codemods.rules.ddp.loops.iteration import receivers
from codemods.rules.ddp.loops.plans import plan, reached_iterations
from migrate_ddp.project.discovery import read_projects


@dataclass(frozen=True)
class Outcome:
    entry_points: tuple[str, ...]
    left: list[str]
    """The `ddp` findings that remain."""
    harm: list[str]
    support_lines: int
    """Of the largest support file."""
    is_stock: bool
    """Whether no support file holds the fallback wrapper."""
    keeps_chunks: bool
    """Whether the main script trains in a sharded loop that never gathers the model's input."""


def undefined_names(files: Mapping[str, bytes]) -> set[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        for path, content in files.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_bytes(content)
        ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--exit-zero", "--quiet"]
        command = [*ruff, "--select=F405,F821", "--output-format=json", "--no-respect-gitignore", "."]
        report = json.loads(subprocess.check_output(command, cwd=folder))
        root = Path(folder).resolve()
    return {(str(Path(row["filename"]).relative_to(root)), row["message"]) for row in report}


def keeps_chunks(project: Project, script: str) -> bool:
    for iteration, scripts in project.fact(reached_iterations).items():
        if iteration.is_sharded and script in scripts and not plan(project, iteration).gathers_input:
            loops = [enclosing(it, ast.For) or function_of(it) for it in receivers(project, iteration)]
            calls = [call for loop in loops if loop for call in within(loop, ast.Call)]
            called = project.calls.reach(it for call in calls for it in project.calls.run_by(call))
            calls += [call for function in called for call in within(function, ast.Call)]
            if any(last_name(call.func) == "backward" for call in calls):
                return True
    return False


def measure(checkout: Path, script: str, is_control: bool) -> Outcome:
    (sources,) = read_projects([checkout])
    before, options = sources.files, Options(folder_name=checkout.name, shard_new=True)
    result = engine.rewrite(before, options)
    changes = result.changes
    after = {**before, **changes}
    unreadable = engine.index(before, options)[0].unreadable
    harm = [f"{p.path}: {p.message}" for p in result.problems if p.path not in unreadable]
    project = engine.index(after, options)[0]
    harm += [f"{path} no longer parses" for path in project.unreadable - unreadable]

    # Ruff cannot read an argument named `async`.
    edited = {path: re.sub(rb"\basync(?=\s*=)", b"asyn_", before[path]) for path in changes if path in before}
    new_names = undefined_names(changes) - undefined_names(edited)
    harm += [f"{path}: {message}" for path, message in sorted(new_names)]
    harm += [f"a second run changes {path}" for path in engine.rewrite(after, options).changes]
    if is_control and any(finding.group == "ddp" for step in result.steps for finding in step.fixed):
        harm.append("a control got a DDP edit")
    support = [content for path, content in after.items() if Path(path).name == SUPPORT_FILE]
    if result.entry_points and not support:
        harm.append("the support file is missing")
    left = [f"{f.path}:{f.line}: {f.message}" for f in result.remaining if f.group == "ddp"]
    lines = max((content.count(b"\n") for content in support), default=0)
    is_stock = not any(b"class _Replicate(" in content for content in support)
    return Outcome(result.entry_points, left, harm, lines, is_stock, keeps_chunks(project, script))


def main(folder: Path, listing: str = "public.tsv") -> int:
    with Path(__file__).with_name(listing).open(newline="") as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    totals: Counter[str] = Counter()
    sizes = []
    for row in rows:
        checkout = folder / row["repo"].replace("/", "+")
        if not checkout.is_dir():
            print(f"{row['repo']}: no checkout at {checkout}")
            totals["missing"] += 1
            continue
        outcome = measure(checkout, row["entry"], row["kind"] == "control")
        notes = outcome.left + outcome.harm
        if row["kind"] == "dataparallel":
            has_main = row["entry"] in outcome.entry_points
            totals.update(listed=1, scripts=len(outcome.entry_points), main=has_main and not outcome.left)
            totals["converted"] += bool(outcome.entry_points) and not outcome.left
            totals.update(stock=has_main and outcome.is_stock, chunks=outcome.keeps_chunks)
            sizes += [outcome.support_lines] * has_main
            notes += ["uses the fallback wrapper"] * (not outcome.is_stock)
            notes += ["gathers its input or loads whole batches"] * (not outcome.keeps_chunks)
            notes += [] if has_main else [f"{row['entry']} was not converted"]
        totals["harmed"] += bool(outcome.harm)
        print(f"{row['repo']}: {len(outcome.entry_points)} converted", *notes, sep="\n    ", flush=True)
    print(
        f"\n{totals['converted']} of {totals['listed']} DataParallel repositories convert with no ddp "
        f"finding left, {totals['main']} of them with their main script. "
        f"{totals['scripts']} scripts were converted. {totals['harmed']} repositories were harmed.\n"
        f"{totals['stock']} use stock DDP alone, and {totals['chunks']} never gather the main loop's input. "
        f"The support file has a median of {median(sizes):.0f} lines and at most {max(sizes)}."
    )
    return int(bool(totals["harmed"] or totals["missing"]))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))

"""`python corpus/measure.py FOLDER [LIST]` measures the conversion on the repositories in LIST.

LIST is public.tsv, the default, or recent.tsv. FOLDER holds one checkout for each, named OWNER+NAME.
They are only read, and none of their code runs.
It exits with 1 if a checkout is missing or a rewrite did harm.
"""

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

from codemods import engine
from codemods.analysis.project import SUPPORT_FILE
from codemods.options import Options
from migrate_ddp.discovery import read_projects


@dataclass(frozen=True)
class Outcome:
    entry_points: tuple[str, ...]
    left: list[str]
    """The `ddp` findings that remain."""
    harm: list[str]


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


def measure(checkout: Path, is_control: bool) -> Outcome:
    (sources,) = read_projects([checkout])
    before, options = sources.files, Options(folder_name=checkout.name)
    result = engine.rewrite(before, options)
    changes = result.changes
    after = {**before, **changes}
    unreadable = engine.index(before, options)[0].unreadable
    harm = [f"{p.path}: {p.message}" for p in result.problems if p.path not in unreadable]
    harm += [f"{path} no longer parses" for path in engine.index(after, options)[0].unreadable - unreadable]

    # Ruff cannot read an argument named `async`.
    edited = {path: re.sub(rb"\basync(?=\s*=)", b"asyn_", before[path]) for path in changes if path in before}
    new_names = undefined_names(changes) - undefined_names(edited)
    harm += [f"{path}: {message}" for path, message in sorted(new_names)]
    harm += [f"a second run changes {path}" for path in engine.rewrite(after, options).changes]
    if is_control and any(finding.group == "ddp" for step in result.steps for finding in step.fixed):
        harm.append("a control got a DDP edit")
    if result.entry_points and not any(path.endswith(SUPPORT_FILE) for path in after):
        harm.append("the support file is missing")
    left = [f"{f.path}:{f.line}: {f.message}" for f in result.remaining if f.group == "ddp"]
    return Outcome(result.entry_points, left, harm)


def main(folder: Path, listing: str = "public.tsv") -> int:
    with Path(__file__).with_name(listing).open(newline="") as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    totals: Counter[str] = Counter()
    for row in rows:
        checkout = folder / row["repo"].replace("/", "+")
        if not checkout.is_dir():
            print(f"{row['repo']}: no checkout at {checkout}")
            totals["missing"] += 1
            continue
        outcome = measure(checkout, row["kind"] == "control")
        notes = outcome.left + outcome.harm
        if row["kind"] == "dataparallel":
            has_main = row["entry"] in outcome.entry_points
            totals.update(listed=1, scripts=len(outcome.entry_points), main=has_main and not outcome.left)
            totals["converted"] += bool(outcome.entry_points) and not outcome.left
            notes += [] if has_main else [f"{row['entry']} was not converted"]
        totals["harmed"] += bool(outcome.harm)
        print(f"{row['repo']}: {len(outcome.entry_points)} converted", *notes, sep="\n    ", flush=True)
    print(
        f"\n{totals['converted']} of {totals['listed']} DataParallel repositories convert with no ddp "
        f"finding left, {totals['main']} of them with their main script. "
        f"{totals['scripts']} scripts were converted. {totals['harmed']} repositories were harmed."
    )
    return int(bool(totals["harmed"] or totals["missing"]))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))

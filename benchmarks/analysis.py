"""`python benchmarks/analysis.py FOLDER [LARGE_PACKAGE]` times `check` and `diff` through the command line.

FOLDER holds one checkout per repository. Times are CPU seconds of whole processes, the median of three.
"""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

_TOOL = (sys.executable, "-m", "migrate_ddp")
_PARSE = """
import ast, contextlib, pathlib, sys, time, warnings
warnings.simplefilter("ignore")
sources = [path.read_bytes() for folder in sys.argv[1:] for path in pathlib.Path(folder).rglob("*.py")]
started = time.process_time()
for source in sources:
    with contextlib.suppress(SyntaxError, ValueError):
        ast.parse(source)
print(time.process_time() - started, sum(source.count(b"\\n") for source in sources))
"""


def cost(*command: object, runs: int = 3) -> tuple[float, int]:
    """CPU seconds and peak megabytes."""
    seconds, memory = [], 0
    for _ in range(runs):
        process = subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        assert process.returncode in (0, 1), command
        seconds.append(usage.ru_utime + usage.ru_stime)
        memory = usage.ru_maxrss // 1024
    return statistics.median(seconds), memory


def against_parsing(title: str, folders: list[Path], runs: int) -> None:
    timings = [subprocess.check_output([sys.executable, "-c", _PARSE, *folders]).split() for _ in range(3)]
    parsing, lines = statistics.median(float(seconds) for seconds, _ in timings), int(timings[0][1])
    print(f"{title}: {lines} lines, ast.parse {parsing:.2f} s")
    for command in ("check", "diff"):
        seconds, memory = cost(*_TOOL, command, *folders, runs=runs)
        print(f"  {command}: {seconds:.2f} s, {seconds / parsing:.1f} times ast.parse, {memory} MB")


def start_up(work: Path) -> None:
    file = shutil.copy(Path(__file__).parents[1] / "corpus" / "layer_table" / "layer_table.py", work)
    commands = ((*_TOOL, "check", file), (sys.executable, "-c", "import click"))
    turns = [[cost(*command, runs=1)[0] for command in commands] for _ in range(25)]
    tool, click = map(statistics.median, zip(*turns, strict=True))
    print(f"one small file: {tool:.3f} s, {tool / click:.1f} times `import click`")


def growth(folders: list[Path], work: Path) -> None:
    """The copies form one project and share their names, which is the hard case for the index."""
    sample = [path for folder in folders[::10] for path in folder.rglob("*.py")]
    seconds = []
    for copies in (1, 10):
        for copy in range(copies):
            for path in sample:
                target = work / str(copies) / str(copy) / path.relative_to(folders[0].parent)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target)
        seconds.append(cost(*_TOOL, "check", work / str(copies))[0])
    print(f"ten times the code in one project: {seconds[1] / seconds[0]:.1f} times the time")


if __name__ == "__main__":
    for name in ("codemods", "migrate_ddp"):  # as installing does
        compileall.compile_dir(Path(__file__).parents[1] / name, quiet=1)
    checkouts = sorted(path for path in Path(sys.argv[1]).iterdir() if path.is_dir())
    against_parsing(f"{len(checkouts)} repositories", checkouts, runs=3)
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as grown:
        start_up(Path(small))
        growth(checkouts, Path(grown))
    for package in map(Path, sys.argv[2:]):
        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(
                package, Path(copy, package.name), ignore=shutil.ignore_patterns("*.so*", "*.pyc")
            )
            against_parsing(package.name, [Path(copy)], runs=1)

"""A batch in the terminal: its progress, and its summary."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from migrate_ddp.batch.pool import Step
from migrate_ddp.batch.results import TONES, Result, Summary
from migrate_ddp.report.terminal import COLOURS, line


class Display:
    """A line for each repository that is done. A terminal also sees what the others are doing."""

    def __init__(self, names: Sequence[str], console: Console) -> None:
        self._names, self._console, self._done = names, console, 0
        # No thread refreshes it, because threads do not survive the workers' forks.
        self._live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def __enter__(self) -> "Display":
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._live.stop()

    def show_steps(self, steps: dict[int, Step]) -> None:
        if self._live.is_started:
            running = (line((f"  {self._names[n]}", "bold"), (step.text, "dim")) for n, step in steps.items())
            self._live.update(Group(Text(f"{self._done} of {len(self._names)} done"), *running), refresh=True)

    def show_result(self, result: Result) -> None:
        self._done += 1
        position = f"[{self._done:{len(str(len(self._names)))}}/{len(self._names)}]"
        outcome = (result.outcome, COLOURS[TONES[result.outcome]])
        reuse = ("(unchanged since the last run)" if result.reused else "", "dim")
        self._console.print(line((position, "dim"), (result.name, "bold"), outcome, reuse), soft_wrap=True)


def show(summary: Summary, output: Path, console: Console) -> None:
    def say(*parts: tuple[str, str]) -> None:
        console.print(line(*parts), soft_wrap=True)

    # The most urgent group comes last, where a long summary leaves it in sight.
    for outcome, results in reversed(summary.groups.items()):
        common = summary.common_reason(outcome)
        if results:
            console.print()
            say((f"{outcome.capitalize()} ({len(results)})", f"bold {COLOURS[TONES[outcome]]}"), (common, ""))
        width = max((len(result.name) for result in results), default=0)
        for result in results:
            facts = ", ".join(_facts(result, summary.dry_run))
            say((f"  {result.name:{width if facts else 1}}", "bold"), (facts, ""))
            details = [
                *result.error.splitlines(),
                *[it for it in result.reasons if it != common][:1],
                result.next_command and f"Next: {result.next_command}",
                result.shared,
            ]
            for detail in filter(None, details):
                say((f"      {detail}", ""))
            if result.report and outcome != "nothing to do":
                say((f"      {output / result.report}", "dim"))
    console.print()
    for note in summary.notes:
        say((note, ""))
    say((", ".join(f"{outcome}: {len(results)}" for outcome, results in summary.groups.items()), "bold"))


def _facts(result: Result, dry_run: bool) -> list[str]:
    fixed = sum(result.fixed.values())
    facts = [
        f"{result.verdict} on {result.gpus} GPUs" if result.gpus else result.verdict or "",
        "with stand-in data or weights" if result.stand_ins else "",
        f"command from {result.command_source}" if result.command_source else "",
        f"branch {result.branch}" if result.branch else "",
        f"{fixed} {'to fix' if dry_run else 'fixed'}" if fixed else "",
        f"{result.left} left" if result.left else "",
    ]
    return list(filter(None, facts))

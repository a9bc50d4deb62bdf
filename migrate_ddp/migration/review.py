"""Asks about each change in the terminal, in the manner of `git add -p`."""

import re
import sys
from dataclasses import replace
from posixpath import basename
from typing import Any

import click
from rich.console import Console
from rich.markdown import Markdown

from codemods.analysis.inference.project import SUPPORT_FILE
from codemods.proposals import Proposal
from codemods.rules import RULES
from migrate_ddp.errors import Refusal
from migrate_ddp.git import patch
from migrate_ddp.git.branches import NewBranch, RebuiltBranch
from migrate_ddp.git.repository import Repository
from migrate_ddp.migration import drafts, pipeline
from migrate_ddp.migration.decisions import Decisions
from migrate_ddp.project import interpreter
from migrate_ddp.report.terminal import line
from migrate_ddp.results import Report
from migrate_ddp.wording import count, place

_HELP = """\
y - accept this change
n - drop it
a - accept it, and the later ones of this rule (unsafe ones only if this one is unsafe)
d - drop it, and the later ones of this rule
e - explain the rule
q - ask no more, and build the branch; the rest keep their earlier decision or their default
Enter takes the answer in capitals. Ctrl-C leaves the branch as it is, and keeps your decisions."""
_MOST_FINDINGS = 8
_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def review(job: pipeline.Job, given: set[str], verify: bool) -> Report:
    """Asks about each change, then builds or rebuilds the branch.

    `given` names the options on the command line. A rebuild takes the other options from the earlier run.
    """
    repository, name = job.repository, job.settings.branch
    destination: NewBranch
    if name in repository.branches():
        destination = RebuiltBranch(repository, name)
        job = _with_options(
            job, {key: it for key, it in destination.build.options.items() if key not in given}
        )
    else:
        destination = NewBranch(repository, name)
    questions = _Questions(repository, Console(stderr=True, soft_wrap=True))
    draft = drafts.prepare(repository, job.settings, job.interpreter, destination, questions)
    questions.conclude()
    return pipeline.migrate(job, verify, draft)


def _with_options(job: pipeline.Job, options: dict[str, Any]) -> pipeline.Job:
    if python := options.pop("python", None):
        job = replace(job, interpreter=interpreter.choose(python))
    options |= {name: tuple(value) for name, value in options.items() if isinstance(value, list)}
    return replace(job, settings=replace(job.settings, **options))


class _Questions(Decisions):
    """Asks while the rewrite runs, so a change that depends on a dropped one is never shown."""

    def __init__(self, repository: Repository, console: Console) -> None:
        super().__init__(repository)
        self._console = console
        self._answers: list[bool] = []
        self._settled: set[str] = set()
        self._for_the_rest: dict[tuple[str, bool], bool] = {}
        self._has_quit = False

    def choose(self, proposal: Proposal) -> bool:
        if not (self._has_quit or proposal.keys <= self._settled):
            answer = self._for_the_rest.get((proposal.rule, proposal.safe))
            if answer is not None or (answer := self._ask(proposal)) is not None:
                self.remember(proposal, answer)
                self._answers.append(answer)
                self._settled |= proposal.keys
        return super().choose(proposal)

    def conclude(self) -> None:
        accepted = sum(self._answers)
        self._console.print(
            line((f"\nAccepted {accepted}, dropped {len(self._answers) - accepted}.", "bold"))
        )

    def _ask(self, proposal: Proposal) -> bool | None:
        earlier = self.about(proposal)
        default = "y" if (proposal.by_default if earlier is None else earlier) else "n"
        self._show(proposal, earlier)
        while True:
            letter = _prompt(f"Accept this change [{'y,n,a,d,e,q,?'.replace(default, default.upper())}]? ")
            match letter or default:
                case "y" | "yes" | "n" | "no" as word:
                    return word.startswith("y")
                case "a" | "d":
                    # Accepting safe changes wholesale must not let an unsafe one through.
                    for safe in (True, proposal.safe) if letter == "a" else (True, False):
                        self._for_the_rest[proposal.rule, safe] = letter == "a"
                    return letter == "a"
                case "e":
                    self._console.print(Markdown(RULES[proposal.rule].page()), soft_wrap=False)
                case "q":
                    self._has_quit = True
                    return None
                case _:
                    self._console.print(_HELP, markup=False, highlight=False)

    def _show(self, proposal: Proposal, earlier: bool | None) -> None:
        say = self._console.print
        safety = (
            ("safe", "green") if proposal.safe else ("UNSAFE: can change results or checkpoints", "yellow")
        )
        history = {None: "", True: "(accepted before)", False: "(dropped before)"}[earlier]
        say()
        title = f"({len(self._answers) + 1}) {RULES[proposal.rule].title}"
        say(line((title, "bold"), (proposal.rule, "dim"), safety, (history, "")))
        preview = proposal.preview()
        for path, content in sorted(preview.after.items()):
            text = patch.unified(preview.before, {path: content}).decode(errors="replace")
            rows = re.split(r"\r?\n", text[text.find("\n@@") + 1 :])[:-1]
            if basename(path) == SUPPORT_FILE:
                added = count(sum(row.startswith("+") for row in rows), "line")
                say(line((path, "bold"), (f"gains {added} of helpers", "dim")))
            else:
                say(line((path, "bold")))
                for row in rows:
                    say(line((row.expandtabs(4), _STYLES.get(row[:1], ""))))
        for finding in proposal.findings[:_MOST_FINDINGS]:
            say(line((place(finding), "bold"), (finding.message, "")))
        if len(proposal.findings) > 1:
            say(line((f"These {len(proposal.findings)} findings are accepted or dropped together.", "dim")))


def _prompt(question: str) -> str:
    click.secho(question, fg="blue", bold=True, nl=False, err=True)
    if not (answer := sys.stdin.readline()):
        click.echo(err=True)
        raise Refusal("the input ended before the review did. The branch is unchanged; decisions are kept.")
    return answer.strip().lower()

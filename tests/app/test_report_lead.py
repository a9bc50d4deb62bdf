"""Every form of a report starts with the verdict and the command that would improve it."""

import io
import json
from dataclasses import replace

from rich.console import Console

from migrate_ddp.batch import display
from migrate_ddp.batch.results import Result, Summary
from migrate_ddp.report import html, markdown, store, terminal
from migrate_ddp.results import REPAIRED, Evidence, Machine, Report, Training, Verification
from tests.app.helpers import BROKEN, FIXED, git, with_branch


def printed(show, *arguments):
    show(*arguments, Console(file=(file := io.StringIO())))
    return file.getvalue()


def test_every_form_leads_with_the_verdict_and_the_next_command(project, tmp_path):
    with_branch(project, {"loss.py": BROKEN}, {"loss.py": FIXED})
    command = f"migrate-ddp verify '{project}' --run train.py"
    verification = Verification(
        (Evidence("training", "partly verified", "It matches.", next_command=command),),
        Machine("python", "2.9", 2, "virtual"),
        training=Training("", "", "", command_source="README.md, line 3", stand_ins=("random CIFAR10",)),
    )
    base, commit = git(project, "rev-parse", "main", "migrate-ddp").split()
    report = Report(str(project), base, "migrate-ddp", commit, (), (), (), (), verification, (), "")
    summary = Summary([Result("lab", "lab").of_report(report)], (), dry_run=False)
    forms = [
        printed(terminal.show, report).partition("Left to do"),
        markdown.render(report).partition("Left to do"),
        html.render(report).partition("<h1>")[2].partition("left to do"),
        store.as_json(report).partition('"project"'),
    ]
    for lead, _, rest in forms:
        assert lead.lower().index("partly verified") < lead.index("--run train.py")
        assert "README.md, line 3" in rest and "random CIFAR10" in rest
    assert str(tmp_path) not in markdown.render(report)
    shown = printed(display.show, summary, tmp_path)
    assert "lab  partly verified on 2 virtual GPUs, with stand-in" in shown and command in shown
    for change in ({"verdict": "passed"}, {"gaps": (REPAIRED,)}):  # with the user's data, these are final
        final = Verification((replace(verification.evidence[0], **change),))
        assert json.loads(store.as_json(replace(report, verification=final)))["next_command"] == ""

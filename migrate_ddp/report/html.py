"""Reports as single HTML files that load nothing."""

import base64
import hashlib
import re
import shlex
from functools import cache
from pathlib import Path
from typing import Any, get_args

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from codemods.analysis.inference.project import SUPPORT_FILE
from codemods.editing.bundle import all_names, bundle
from codemods.rules import RULES
from migrate_ddp import wording
from migrate_ddp.git.repository import Repository
from migrate_ddp.report import changes, charts, diffs, outline
from migrate_ddp.results import Effect, Report

_TEMPLATES = Path(__file__).with_name("templates")


def render(report: Report) -> str:
    repository = Repository(Path(report.project))
    shown = list(changes.shown_changes(repository, report))
    verification = report.verification
    steps = verification.training.steps if verification.training else ()
    left = sorted(report.remaining, key=lambda finding: list(RULES).index(finding.rule))
    return page(
        "report.html",
        report=report,
        name=repository.project.name,
        changes=shown,
        left={rule: [it for it in left if it.rule == rule] for rule in dict.fromkeys(it.rule for it in left)},
        excerpts=changes.excerpts(repository, report),
        paths=sorted({file.path for change in shown for file in change.files} | {it.path for it in left}),
        tests=sorted(verification.tests, key=lambda test: get_args(Effect).index(test.effect)),
        step_time=outline.step_time(verification),
        losses=charts.losses(steps),
        gradients=charts.gradient_differences(steps),
    )


def page(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def load() -> None:
    """Compile now what `render` compiles on first use, for a program that forks for each report."""
    for template in _TEMPLATES.glob("*.html"):
        _environment().get_template(template.name)
    diffs.learn(SUPPORT_FILE, diffs.lines_of(SUPPORT_FILE, bundle(all_names()).encode()))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = ((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("style.css", "script.js"))
    environment.globals.update(
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        chart_size=(charts.WIDTH, charts.HEIGHT),
        rules=RULES,
    )
    environment.filters.update(
        advice=outline.advice,
        conditions=outline.conditions,
        training_facts=outline.training_facts,
        protection=outline.protection,
        start_failure=outline.start_failure,
        missing_packages=outline.missing_packages,
        prose=_prose,
        tone=outline.tone,
        counted=wording.count,
        place=wording.place,
        shell=shlex.quote,
    )
    return environment


def _prose(text: str) -> Markup:
    """Text in which backticks enclose code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))

"""Runs one rule, and turns its diagnoses into findings. Ignore comments and excluded files apply here."""

import ast
import sys
import traceback
from dataclasses import replace

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import Source
from codemods.analysis.source.syntax import module_of
from codemods.editing.edits import Fix, source_of
from codemods.results import Finding, Note, Problem
from codemods.rules.base import Diagnosis, Rule
from codemods.rules.ddp.scripts.trained_models import makes_no_replicas

_FRAMES = 4000
"""Inference is bounded in depth, but takes some ten frames for each level."""


def diagnose(rule: Rule, project: Project) -> tuple[dict[Finding, Fix | None], list[Problem]]:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _FRAMES))
    try:
        is_moot = rule.group == "replication" and project.fact(makes_no_replicas)
        diagnoses = [] if is_moot else list(rule.find(project))
    except Exception as error:  # one rule's bug must not cost the user the other rules
        message = f"rule {rule.name} failed, so it reports nothing: {type(error).__name__}: {error}"
        return {}, [Problem(_blamed_path(error), 0, message)]
    only = project.options.only
    found: dict[Finding, Fix | None] = {}
    blocked: set[Fix | None] = set()
    notes: list[Problem] = []
    for diagnosis in diagnoses:
        source, line, column = _locate(diagnosis)
        fix = diagnosis.fix
        if diagnosis.is_note:
            notes.append(Note(source.path, source.line_in_file(line), diagnosis.message))
        elif rule.is_silenced(source.line(line)):
            blocked.add(fix)
        elif only is None or source.path in only:
            if fix and only is not None and any(source_of(edit).path not in only for edit in fix.edits):
                blocked.add(fix)
            finding = Finding(
                source.path,
                source.line_in_file(line),
                column,
                rule.name,
                rule.group,
                diagnosis.message,
                None if fix is None else "safe" if fix.safe else "unsafe",
            )
            found.setdefault(finding, fix)
    kept = {f: fix for f, fix in found.items() if fix not in blocked}
    return kept | {replace(f, fix=None): None for f in found if f not in kept}, notes


def _locate(diagnosis: Diagnosis) -> tuple[Source, int, int]:
    if isinstance(diagnosis.place, tuple):
        source, offset = diagnosis.place
        return source, *source.position(offset)
    module = module_of(diagnosis.place)
    return module, *module.position(module.span(diagnosis.place)[0])


def _blamed_path(error: Exception) -> str:
    """The file that a rule was looking at when it raised."""
    frames = reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)])
    nodes = (value for frame in frames for value in frame.f_locals.values() if isinstance(value, ast.AST))
    return next((module_of(node).path for node in nodes if hasattr(node, "parent")), ".")

"""Runs the codemods on a project's sources, under its settings."""

from dataclasses import replace
from typing import TypeVar

from codemods import engine, rules
from codemods.options import Options
from codemods.proposals import Choose
from codemods.results import Analysis, Problem, Rewrite
from migrate_ddp.errors import Refusal
from migrate_ddp.project import garbage_collection
from migrate_ddp.project.discovery import Sources
from migrate_ddp.project.interpreter import Interpreter
from migrate_ddp.project.settings import Settings

Result = TypeVar("Result", Analysis, Rewrite)
_LFS_POINTER = b"version https://git-lfs."


def check(sources: Sources, settings: Settings, interpreter: Interpreter) -> Analysis:
    with garbage_collection.postponed(_size(sources)):
        result = engine.check(sources.files, _options(sources, settings, interpreter))
    return _with_read_problems(result, sources)


def rewrite(
    sources: Sources, settings: Settings, interpreter: Interpreter, choose: Choose | None = None
) -> Rewrite:
    options = _options(sources, settings, interpreter)
    with garbage_collection.postponed(_size(sources)):
        result = engine.rewrite(sources.files, options, choose)
    return _with_read_problems(result, sources)


def _size(sources: Sources) -> int:
    return sum(len(content) for path, content in sources.files.items() if path.endswith(".py"))


def _with_read_problems(result: Result, sources: Sources) -> Result:
    """Adds the errors from reading the files, and reports a Git LFS pointer as such, not as bad syntax."""
    cause = "skipped: it is stored in Git LFS, and only its pointer was read"
    pointers = [it for it in result.notes if sources.files.get(it.path, b"").startswith(_LFS_POINTER)]
    problems = sources.problems + result.problems + tuple([Problem(it.path, 0, cause) for it in pointers])
    notes = (it for it in result.notes if it not in pointers and it.path in (sources.named or sources.files))
    return replace(result, problems=problems, notes=tuple(notes))


def _options(sources: Sources, settings: Settings, interpreter: Interpreter) -> Options:
    try:
        rules.named((*settings.select, *settings.ignore))
    except ValueError as error:
        raise Refusal(str(error)) from error
    only = sources.named
    if settings.exclude:
        candidates = sources.files if only is None else only
        only = frozenset(path for path in candidates if not settings.excludes(sources.root / path))
    return Options(
        select=settings.select,
        ignore=settings.ignore,
        unsafe_fixes=settings.unsafe_fixes,
        single_gpu=settings.single_gpu,
        shard=settings.strategy == "sharded",
        shard_new=settings.strategy == "auto",
        only=only,
        folder_name=sources.root.name,
        libraries=interpreter.libraries,
    )

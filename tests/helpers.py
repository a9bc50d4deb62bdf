"""Runs the codemods on sources that are written out in a test."""

from inspect import cleandoc

from codemods import engine
from codemods.options import Options


def as_files(sources):
    """One source, or a dict of them by path, as the engine takes them."""
    if isinstance(sources, str | bytes):
        sources = {"model.py": sources}
    return {
        path: text if isinstance(text, bytes) else (cleandoc(text) + "\n").encode()
        for path, text in sources.items()
    }


def project_of(sources, **options):
    project, problems = engine.index(as_files(sources), Options(**options))
    assert not problems
    return project


def findings(sources, *rules, **options):
    analysis = engine.check(as_files(sources), Options(select=rules, **options))
    assert not analysis.problems
    return analysis.findings


def rewritten(sources, *rules, **options):
    """Every file after the fixes. Also checks that a second run would change nothing."""
    files, settings = as_files(sources), Options(select=rules, **options)
    result = engine.rewrite(files, settings)
    assert not result.problems
    files |= result.changes
    assert not engine.rewrite(files, settings).steps
    return files


def write(folder, files):
    for path, content in as_files(files).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return folder

"""Parses a file's bytes into a Source, or says why that fails."""

import sys

from codemods.analysis.source.files import Module, Source
from codemods.analysis.source.notebook import Notebook
from codemods.options import MAX_NOTEBOOK_BYTES, MAX_SOURCE_BYTES
from codemods.results import Problem


def read(path: str, content: bytes) -> Source | Problem:
    is_notebook = path.endswith(".ipynb")
    limit = MAX_NOTEBOOK_BYTES if is_notebook else MAX_SOURCE_BYTES
    if len(content) > limit:
        return Problem(path, 0, f"skipped: larger than the limit of {limit // 1_000_000} MB")
    try:
        if is_notebook and (b"torch" in content or b".data[0]" in content):
            return Notebook(path, content)
        return Module(path, content) if path.endswith(".py") else Source(path, content)
    except SyntaxError as error:
        line = 0 if is_notebook else error.lineno or 0
        return Problem(path, line, f"skipped: does not parse{_dialect(error)}: {error.msg}")
    except (RecursionError, MemoryError):
        return Problem(path, 0, "skipped: nested too deeply for Python's parser")
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        return Problem(path, 0, f"skipped: cannot be read: {error}")


def _dialect(error: SyntaxError) -> str:
    """A hint, for a syntax error's message, that the file may be written for another Python."""
    if "Missing parentheses in call" in error.msg:
        return " (Python 2?)"
    host = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    return "" if isinstance(error, IndentationError) else f" as {host}, which runs migrate-ddp"

"""Notes the paths that a program looked for in vain, and its options, so that a failure can name both."""

from __future__ import annotations

import argparse
import atexit
import glob
import os
import re
import sys
import traceback
from typing import Any

from ..hooks import Function, wrap
from . import trace
from .own_files import as_written, is_called_by_project, is_own

_paths: dict[str, None] = {}
"""In the order in which they were last asked for."""


def install() -> None:
    if trace.in_program():
        sys.addaudithook(_audit)
        for name in ("exists", "isdir", "isfile"):
            wrap(os.path, name, _test)
        wrap(argparse.ArgumentParser, "parse_known_args", _note_options)
        atexit.register(_report)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_read or event in ("os.listdir", "os.scandir", "glob.glob"):
        _note(arguments[0])
    elif event == "urllib.Request":
        trace.write("download", url=str(arguments[0]).partition("?")[0])


def _test(test: Function, *args: Any, **kwargs: Any) -> Any:
    found = test(*args, **kwargs)
    if not found and args and is_called_by_project():
        _note(args[0])
    return found


def _note(path: Any) -> None:
    if trace.Progress.steps or not isinstance(path, (str, os.PathLike)) or os.access(path, os.F_OK):
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file.startswith("<frozen importlib"):  # a library that looks for its own settings
            return
        if is_own(file):
            _paths.pop(name := os.fsdecode(path), None)
            _paths[name] = None
            return


def _note_options(parse: Function, parser: Any, /, *args: Any, **kwargs: Any) -> Any:
    options, rest = parse(parser, *args, **kwargs)
    for action in parser._actions:
        value = getattr(options, action.dest, "")
        flag = max(action.option_strings, key=len, default=action.dest)
        if value and isinstance(value, (str, os.PathLike)):
            trace.fact("option", flag=flag, value=os.fsdecode(value))
        elif value is None and re.search("dir|path|root|data|file|conf", action.dest):
            trace.fact("unset path", flag=flag)
    return options, rest


def _report() -> None:
    if trace.in_program() and not trace.Progress.steps:
        for path in list(_paths)[-20:]:
            if not (os.access(path, os.F_OK) or glob.glob(path)):
                trace.write("absent", path=as_written(path))

"""Runs a sample before and after a rule's fix, against the libraries of this environment."""

import runpy
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
import torch

from tests.helpers import as_files, findings, rewritten, write

INSTALLED = (Path(sysconfig.get_path("purelib")),)


def old_program(*lines):
    """These lines, after the imports that code for torch 0.3 starts with."""
    imports = ["import torch", "from torch import nn", "from torch.autograd import Variable"]
    return as_files("\n".join([*imports, *lines, ""]).encode())


def result_of(files):
    """The variable `result` of model.py. Its imports and safe globals are undone afterwards."""
    allowed = torch.serialization.get_safe_globals()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(write(Path(folder), files))
        patch.chdir(folder)
        try:
            return runpy.run_path("model.py", run_name="__main__")["result"]
        finally:
            for path in as_files(files):
                sys.modules.pop(Path(path).stem, None)
            torch.serialization.clear_safe_globals()
            torch.serialization.add_safe_globals(allowed)


def fixed(sources, rule, error=Exception, **options):
    """The result after the fix, for a sample that fails without it."""
    with pytest.raises(error):
        result_of(as_files(sources))
    return result_of(rewritten(sources, rule, libraries=INSTALLED, **options))


def is_left_alone(sources, rule):
    return not findings(sources, rule, libraries=INSTALLED)


def installed(folder, *releases):
    """An environment that has these releases, such as `numpy-1.23.5`."""
    for release in releases:
        (folder / f"{release}.dist-info").mkdir(parents=True)
    return (folder,)

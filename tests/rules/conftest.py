import os
import subprocess
import sys
from dataclasses import dataclass
from inspect import cleandoc
from pathlib import Path

import pytest

from migrate_ddp.injected.virtual_gpu import environment
from tests.helpers import findings, rewritten, write

HEAD = """\
import torch
from torch import nn
from torch.nn import functional as F

def agree(got, want):
    torch.testing.assert_close(got, want, check_device=False, atol=1e-5, rtol=1e-4)

"""


@dataclass
class TwoGpus:
    """Judges programs that compare a wrapped model with the bare one, through `agree`."""

    process: subprocess.Popen
    folders: pytest.TempPathFactory

    def error(self, files):
        print(write(self.folders.mktemp("program"), files) / "model.py", file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, "the interpreter has ended"
        return answer.strip()

    def _broken(self, program, rule, fix):
        source = (HEAD + cleandoc(program) + "\n").encode()
        assert {(it.rule, it.fix) for it in findings(source, "replication")} == {(rule, fix)}
        error = self.error(source)
        assert error and not error.startswith(("NameError", "SyntaxError"))
        return source

    def mended(self, program, rule, fix="safe"):
        """Returns the new code."""
        files = rewritten(self._broken(program, rule, fix), "replication", unsafe_fixes=fix == "unsafe")
        assert self.error(files) == "", files["model.py"].decode()
        assert not findings(files, "replication")
        return files["model.py"].decode()

    def reported(self, program, rule):
        self._broken(program, rule, None)

    def healthy(self, program):
        source = (HEAD + cleandoc(program) + "\n").encode()
        assert not findings(source, "replication")
        assert self.error(source) == ""


@pytest.fixture(scope="session")
def two_gpus(tmp_path_factory):
    command = [sys.executable, Path(__file__).with_name("run_programs.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(2, os.environ), **pipes) as process:
        yield TwoGpus(process, tmp_path_factory)

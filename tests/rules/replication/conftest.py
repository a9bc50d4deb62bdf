"""The `two_gpus` fixture, which runs programs on two virtual GPUs before and after the fixes."""

import json
import os
import subprocess
import sys
from inspect import cleandoc
from pathlib import Path

import pytest

from migrate_ddp.injected.virtual_gpu import environment
from tests.helpers import findings, rewritten, write
from tests.rules.replication.programs import sample_files

HEAD = """\
import torch
from torch import nn
from torch.nn import functional as F

def agree(got, want):
    torch.testing.assert_close(got, want, check_device=False, atol=1e-5, rtol=1e-4)

"""


class TwoGpus:
    """Each public method asserts what its docstring says. A program can compare tensors with `agree`."""

    def __init__(self, worker, folders):
        self._worker, self._folders, self._samples = worker, folders, {}

    def fixed(self, program, rule, fix="safe"):
        """The program fails, only `rule` reports it, and it runs after the fix. Returns the new code."""
        files = rewritten(self._failing(program, rule, fix), "replication", unsafe_fixes=fix == "unsafe")
        assert self._ask("program_error", files) == "", files["model.py"].decode()
        assert not findings(files, "replication")
        return files["model.py"].decode()

    def reported(self, program, rule):
        """The program fails, and only `rule` reports it, without a fix."""
        self._failing(program, rule, None)

    def left_alone(self, program):
        """The program runs, and no rule reports it."""
        source = (HEAD + cleandoc(program) + "\n").encode()
        assert not findings(source, "replication")
        assert self._ask("program_error", source) == ""

    def sample_fixed(self, rule, case):
        """A case in the rule's sample differs under DataParallel, and after the fix matches the original."""
        if rule not in self._samples:
            before = sample_files(rule)
            after = rewritten(before, "replication")
            assert rule in {finding.rule for finding in findings(before, "replication")}
            assert not findings(after, "replication")
            self._samples[rule] = self._ask("compare_samples", before, after)
        differences = self._samples[rule][case]
        assert differences["wrapped before"]
        assert differences["wrapped after"] == differences["unwrapped after"] == ""

    def sample_left_alone(self, name):
        """Every case in a sample works under DataParallel, and no rule reports it."""
        files = sample_files(name)
        assert not findings(files)
        differences = self._ask("compare_samples", files, files)
        assert differences
        assert [case for case, found in differences.items() if found["wrapped before"]] == []

    def fixed_with_the_same_result(self, source):
        """The fix makes `model` work under DataParallel, and does not change the program's `result`."""
        before = self._ask("result_and_error", source)
        after = self._ask("result_and_error", rewritten(source, "replication"))
        assert after["result"] == before["result"]
        assert before["error"] and not after["error"]

    def _failing(self, program, rule, fix):
        source = (HEAD + cleandoc(program) + "\n").encode()
        assert {(it.rule, it.fix) for it in findings(source, "replication")} == {(rule, fix)}
        error = self._ask("program_error", source)
        assert error and not error.startswith(("NameError", "SyntaxError"))
        return source

    def _ask(self, function, *projects):
        folders = [str(write(self._folders.mktemp("program"), files)) for files in projects]
        print(json.dumps([function, *folders]), file=self._worker.stdin, flush=True)
        line = self._worker.stdout.readline()
        assert line, "the worker has ended"
        answer = json.loads(line)
        assert "value" in answer, answer["traceback"]
        return answer["value"]


@pytest.fixture(scope="session")
def two_gpus(tmp_path_factory):
    command = [sys.executable, Path(__file__).with_name("worker.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(2, os.environ), **pipes) as worker:
        yield TwoGpus(worker, tmp_path_factory)

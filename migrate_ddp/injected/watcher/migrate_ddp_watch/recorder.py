"""A pytest plugin that writes down each result as it comes, so that a crash or a hang loses none."""

from __future__ import annotations

import json
import os
import random
import sys
import zlib
from typing import Any

import pytest

from .sandbox import RANKS

_REQUEST = json.loads(os.environ["MIGRATE_DDP_TESTS"])
_STARTED_BY_A_TEST = "PYTEST_CURRENT_TEST" in os.environ


def pytest_configure(config: Any) -> None:
    if _STARTED_BY_A_TEST:
        return
    # The two runs can only be compared if neither stops at its first failure.
    config.option.maxfail = 0
    config.option.continue_on_collection_errors = True
    config.pluginmanager.register(_Steering())
    if not hasattr(config, "workerinput"):  # xdist passes its workers' results on to the first process
        config.pluginmanager.register(_Recorder())


class _Steering:
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if chosen := set(_REQUEST["only"]):
            items[:] = [item for item in items if chosen & {item.nodeid, item.nodeid.partition("::")[0]}]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: Any) -> None:
        """Before and after, a test draws the same numbers. Its fixtures can still set their own seed."""
        seed = zlib.crc32(ascii((item.nodeid, _REQUEST["attempt"])).encode())
        random.seed(seed)
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed(seed)
        if hasattr(sys.modules.get("torch"), "manual_seed"):
            sys.modules["torch"].manual_seed(seed)


class _Recorder:
    def __init__(self) -> None:
        self._descriptor = os.open(_REQUEST["events"], os.O_WRONLY | os.O_APPEND)
        self._write("ranks", str(RANKS))

    def _write(self, event: str, name: str = "", error: str = "") -> None:
        os.write(self._descriptor, json.dumps([event, name, error]).encode() + b"\n")

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._write(f"collection {report.outcome}", report.nodeid, _error(report))

    def pytest_collection_finish(self, session: Any) -> None:
        for item in session.items:
            self._write("collected", item.nodeid)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        for name in ids:
            self._write("collected", name)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write("started", nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._write("ended", nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed and str(report.longrepr).startswith("[XPASS(strict)]"):
            self._write("passed", report.nodeid)
        elif report.failed or report.skipped or (report.passed and report.when == "call"):
            self._write(report.outcome, report.nodeid, _error(report))

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        self._write("finished", str(int(exitstatus)))


def _error(report: Any) -> str:
    """The line that names the cause. A replica's error comes last, after a traceback in the message."""
    if report.skipped and isinstance(report.longrepr, tuple):
        return str(report.longrepr[2])[:300]
    if not report.failed:
        return ""
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = (crash.message if crash else report.longreprtext).strip().splitlines() or [""]
    line: str = lines[0] if crash and "Traceback (most recent call last)" not in crash.message else lines[-1]
    return (line[1:] if line.startswith("E ") else line).strip()[:300]

"""Runs a script as far as its argument parser, or imports a module, and writes down how that ended.

As a program it does so for each target of a request from `migrate_ddp.verify.starts`.
"""

from __future__ import annotations

import importlib
import json
import os
import runpy
import sys
import tempfile
import threading
import time
import traceback
from typing import Any, NoReturn

from .hooks import Function, after_import, wrap
from .sandbox import RANKS
from .terminal import offer_terminal

# A script with no parser is stopped where its work begins.
_PARSERS = {"argparse": "ArgumentParser.parse_known_args", "optparse": "OptionParser.parse_args"}
_WORK = {"click": "Command.main", "absl.app": "run", "fire": "Fire", "torch": "nn.Module.__call__"}
_CODE_FAULTS = (ImportError, SyntaxError, NameError, AttributeError)


class Watch:
    def __init__(self, answers: str, request: dict[str, Any]) -> None:
        self._project, self._packages, seconds = request["project"], request["packages"], request["seconds"]
        self._answers, self._pid = answers, os.getpid()
        self._started, self._seconds = time.monotonic(), seconds
        timer = threading.Timer(seconds, self.finish, kwargs={"is_late": True})
        timer.daemon = True
        timer.start()
        offer_terminal()
        sys.excepthook = lambda kind, error, trace: self.finish(error)
        for table, hook in ((_PARSERS, self._parse), (_WORK, self._work)):
            for module, path in table.items():
                self._hook(module, path, hook)

    def _hook(self, module: str, path: str, hook: Function) -> None:
        def install() -> None:
            owner, (*owners, name) = sys.modules[module], path.split(".")
            for part in owners:
                owner = getattr(owner, part, owner)
            if hasattr(owner, name):
                wrap(owner, name, hook)

        after_import(module, install)

    def _parse(self, parse: Function, *args: Any, **kwargs: Any) -> Any:
        """A module that parses as it is imported gets its defaults, so that the later imports run too."""
        self._work(lambda: None)
        try:
            return parse(*args, **kwargs)
        except SystemExit:
            self.finish()

    def _work(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        if os.getpid() == self._pid and not any(file.startswith("<frozen importlib") for file in files):
            self.finish()
        return function(*args, **kwargs)

    def finish(self, error: BaseException | None = None, is_late: bool = False) -> NoReturn:
        answer: dict[str, Any] = {"is_late": is_late, "seconds": time.monotonic() - self._started}
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            traceback.print_exception(type(error), error, error.__traceback__)
            answer.update(_described(error, self._project))
        if stale := _from_elsewhere(self._packages, self._project):
            answer.update(
                error=f"ImportError: it imported {stale}, and not the project's own", at_import=True
            )
        descriptor = os.open(self._answers, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        os.write(descriptor, json.dumps(answer).encode() + b"\n")
        # A rank that left now could break another's last collective.
        while "error" not in answer and _count(self._answers) < RANKS:
            if time.monotonic() - self._started > self._seconds + 5:
                break
            time.sleep(0.02)
        os._exit(int("error" in answer))


def _count(answers: str) -> int:
    with open(answers, "rb") as file:
        return file.read().count(b"\n")


def _from_elsewhere(packages: list[str], project: str) -> str:
    """An installed copy of one of the project's packages says nothing about the commit."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in packages)
    return next((it for it in files if it and not os.path.realpath(it).startswith(project + os.sep)), "")


def _described(error: BaseException, project: str) -> dict[str, Any]:
    frames = traceback.extract_tb(error.__traceback__)
    own = [it for it in frames if os.path.abspath(it.filename).startswith(project + os.sep)]
    own = [it for it in own if it.filename.endswith(".py") and not it.filename.endswith("ddp_support.py")]
    place = f" ({os.path.relpath(own[-1].filename, project)}:{own[-1].lineno})" if own else ""
    text = " ".join(f"{type(error).__name__}: {error}".replace(project + os.sep, "").split())[:300]
    is_import = any((it.line or "").startswith(("import ", "from ")) for it in own)
    return {"error": text + place, "at_import": is_import or isinstance(error, _CODE_FAULTS)}


def watch_rank() -> None:
    """For a rank that torchrun starts. Its own children are left alone."""
    request = json.loads(os.environ["MIGRATE_DDP_START"])
    # The process number outlasts the restart that `share_hash_seed` makes.
    if os.environ.setdefault("MIGRATE_DDP_STARTED", str(os.getpid())) == str(os.getpid()):
        Watch(os.environ["MIGRATE_DDP_ANSWERS"], request)


def _run(way: dict[str, Any], run_name: str) -> None:
    roots = [os.path.abspath(root) for root in way["roots"]]
    if way["installed"]:
        roots = [tempfile.mkdtemp()]
        for path in way["installed"]:
            os.symlink(os.path.abspath(path), os.path.join(roots[0], os.path.basename(os.path.abspath(path))))
    os.chdir(way["folder"] or ".")
    kind, name = way["target"][0], way["target"][-1]
    sys.argv = [name]
    if kind == "import":
        sys.path[:1] = roots
        importlib.import_module(name)
    elif way["code"]:
        sys.path[:1] = [os.getcwd(), *roots]
        exec(way["code"], {})
    elif kind == "-m":
        sys.path[:1] = [os.getcwd(), *roots]
        runpy.run_module(name, run_name=run_name, alter_sys=True)
    else:
        sys.path[:1] = [os.path.dirname(os.path.abspath(name)), *roots]
        runpy.run_path(os.path.abspath(name), run_name=run_name)


def _in_a_child(way: dict[str, Any], run_name: str, answers: str, request: dict[str, Any]) -> None:
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        watch = Watch(answers, request)
        try:
            _run(way, run_name)
        except BaseException as error:
            watch.finish(error)
        watch.finish()
    status = os.waitpid(child, 0)[1]
    if not os.path.exists(answers):
        with open(answers, "w") as file:
            ending = {"error": f"SystemExit: it ended with status {status}", "at_import": False}
            print(json.dumps(ending if status else {}), file=file)


def _has_worked(answers: str) -> bool:
    with open(answers) as file:
        return "error" not in json.loads(file.readline())


def main() -> None:
    with open(sys.argv[1], encoding="ascii") as file:
        request = json.load(file)
    sys.path[0] = os.path.dirname(sys.argv[1])  # not the project's folder, which each way adds if it should
    if request["needs_torch"]:
        importlib.import_module("torch")  # once, since it takes seconds
    for number, target in enumerate(request["targets"]):
        for index, way in enumerate(target["ways"]):
            print(f"--- {target['path']}: {' '.join(way['target'])}")
            answers = f"{sys.argv[1]}-{number}-{index}"
            _in_a_child(way, target["run_name"], answers, request)
            if _has_worked(answers):
                break


if __name__ == "__main__":
    main()

"""Parses a training command, as `--run` takes it."""

import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from codemods.analysis.inference.packaging import ConsoleScript, console_scripts
from codemods.rules.ddp.launching.torchrun import confuses_torchrun
from migrate_ddp.errors import Refusal

_WORD = r"""(?:"[^"]*"|'[^']*'|\\.|[^\s"'\\])+"""
_FORM = re.compile(
    rf"\s*(?:cd\s+(?P<folder>{_WORD})\s*&&\s*)?(?P<variables>(?:\w+=(?:{_WORD})?\s+)*)"
    rf"(?:python[\d.]*\s+(?:-u\s+)?)?(?P<call>(?:-m\s+(?P<module>[\w.]+)|(?P<script>{_WORD}))(?:\s.*)?)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Command:
    setup: str
    """A change of folder and variables, as shell text."""
    call: str
    """What follows `python` or `torchrun`, as it was typed."""
    script: str
    """Its path in the project."""
    folder: str = "."
    console: ConsoleScript | None = None
    """The installed command that `call` starts with, if it names no file or module."""

    @classmethod
    def parse(cls, text: str, files: Mapping[str, bytes]) -> "Command":
        if not (match := _FORM.fullmatch(text)):
            raise Refusal(f'--run {text!r} must look like "train.py ARGS" or "-m package.train ARGS"')
        if match["module"]:
            stem = match["module"].replace(".", "/")
            names = [f"{root}{stem}{end}" for root in ("", "src/") for end in (".py", "/__main__.py")]
        else:
            names = shlex.split(match["script"])
        folder = shlex.split(match["folder"] or ".")[0]
        paths = [posixpath.normpath(posixpath.join(folder, name)) for name in names]
        script = next((path for path in paths if path in files and path.endswith(".py")), None)
        console = None if script else next((it for it in console_scripts(files) if [it.name] == names), None)
        if (script := console.path if console else script) is None:
            raise Refusal(
                f"--run: {paths[0]} is not a Python script that is committed to the project. Give the script "
                'and its arguments without a launcher, as in --run "train.py --epochs 1".'
            )
        move = f"cd {match['folder']} && " if match["folder"] else ""
        return cls(move + match["variables"], match["call"].strip(), script, folder, console)

    def as_typed(self, program: Sequence[str]) -> str:
        """The command for a user, where `program` is `python` or torchrun with its options."""
        return self.setup + " ".join([*(without_python(program) if self.console else program), self.call])

    def started_by(self, python: str) -> str:
        """The command for a run, in which the project need not be installed."""
        if not self.console:
            return f"{self.setup}{python} {self.call}"
        arguments = re.sub(_WORD, "", self.call, count=1)
        return f"{self.setup}{python} -c {shlex.quote(console_code(self.console))}{arguments}"


def console_code(script: ConsoleScript) -> str:
    """What the file that pip installs for a command does."""
    start = f"import sys; sys.argv[0] = {script.name!r}; from {script.module} import {script.function}"
    return f"{start}; sys.exit({script.function}())"


def without_python(program: Sequence[str]) -> list[str]:
    """What starts an installed command in place of `program`: nothing, or torchrun with `--no-python`."""
    options = [word for word in program if word != "--"]
    return [*options, "--no-python", *program[len(options) :]] if "torchrun" in program else []


def torchrun(ranks: int, call: str) -> list[str]:
    """The words in front of a script that is given the options in `call`."""
    return ["torchrun", "--nproc-per-node", str(ranks), *["--"] * confuses_torchrun(call.split())]

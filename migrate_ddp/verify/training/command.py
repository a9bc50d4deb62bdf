"""Parses a training command, as `--run` takes it."""

import posixpath
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass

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

    @classmethod
    def parse(cls, text: str, files: Collection[str]) -> "Command":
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
        if script is None:
            raise Refusal(
                f"--run: {paths[0]} is not a Python script that is committed to the project. Give the script "
                'and its arguments without a launcher, as in --run "train.py --epochs 1".'
            )
        move = f"cd {match['folder']} && " if match["folder"] else ""
        return cls(move + match["variables"], match["call"].strip(), script, folder)

    def started_by(self, program: str) -> str:
        return f"{self.setup}{program} {self.call}"


def torchrun(ranks: int, call: str) -> list[str]:
    """The words in front of a script that is given the options in `call`."""
    return ["torchrun", "--nproc-per-node", str(ranks), *["--"] * confuses_torchrun(call.split())]

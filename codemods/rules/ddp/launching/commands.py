"""The commands of a shell script that start a Python script.

CUDA_VISIBLE_DEVICES=0,1 python train.py --lr 0.1
srun uv run -m tools.train
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from posixpath import join, normpath

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import Source
from codemods.analysis.source.imports import folders_above

GAP = r"(?:[ \t]|\\\r?\n)+"
WORD = r"""(?:"[^"\n]*"|'[^'\n]*'|\$\([^)]*\)+|(?!\\\r?\n)[^\s;&|)])+"""
_UV_OPTION = (
    rf"(?:(?:-p|--python|--with|--extra|--group|--project|--package|--env-file){GAP}\S+|--[\w-]*(?:=\S+)?)"
)
_FOLDER = r"""(?:[^\s;&|("']*/)?"""
_LAUNCH = re.compile(
    rf"""(?<![^\s;&|(])(?:(?P<uv>uv{GAP}run(?:{GAP}{_UV_OPTION})*)
    |(?:(?P<python>{_FOLDER}python(?:3[\d.]*)?|"?\$\{{?PYTHON\w*\}}?"?)(?:{GAP}-u)?
    (?P<run>{GAP}-m{GAP}torch\.distributed\.run)?|(?P<torchrun>torchrun))
    (?P<options>(?:{GAP}--(?:[\w-]+(?:=(?:\$\([^)]*\)|\$(?!\()|[^\s$])+)?)?)*))
    (?={GAP}(?:-m{GAP}(?P<module>[\w.]+)|(?P<script>[^\s;&|]+\.py["']?)(?![\w.]))
    (?P<arguments>(?:{GAP}(?!\#){WORD})*))""",
    re.VERBOSE,
)
_PRINTS = re.compile(r"\b(echo|printf)\b")
_OTHER_LAUNCHER = re.compile(r"\b(mpirun|mpiexec|horovodrun|torchrun|distributed\.(run|launch))\b")
_MOVE = re.compile(r"""(?m)^[ \t]*#.*|\bcd\s+["']?([^\s;&|"')]+)""")
_PIPED = re.compile(r"[ \t\"']*\|(?!\s*tee\b)")
_REDIRECTION = re.compile(r"\d?[<>]")


@dataclass(frozen=True)
class Launch:
    """`python train.py`, `uv run train.py` or `torchrun train.py`, as part of a command."""

    source: Source
    match: re.Match[str]
    lead: str
    """The part of the command before the match, such as `time srun `."""

    @property
    def start(self) -> int:
        return self.match.start()

    @property
    def is_torchrun(self) -> bool:
        return bool(self.match["run"] or self.match["torchrun"])

    @cached_property
    def arguments(self) -> list[str]:
        return words(self.match["arguments"])

    @property
    def following(self) -> str:
        """The rest of the file."""
        return self.source.text[self.match.end("arguments") :]

    @property
    def is_in_background(self) -> bool:
        return bool(re.match(r"(?:\\\r?\n|[^\n;#])*?(?<![&<>|])&(?![&>])", self.source.text[self.start :]))

    def earlier(self, pattern: re.Pattern[str]) -> list[str]:
        """The first group of each match above this command."""
        found = _matches(pattern, self.source.text)
        return [match[1] for match in found if match[1] is not None and match.end() <= self.start]

    def started(self, project: Project) -> str:
        """The file that it runs, if one fits: from the folder of the last `cd`, or of the shell script."""
        if self.match["module"]:
            stem = self.match["module"].replace(".", "/")
            names = [f"{stem}.py", f"{stem}/__main__.py"]
        else:
            names = [re.sub(r"""^.*[$})][^/]*/|["']""", "", self.match["script"])]
        moves = self.earlier(_MOVE)
        # A variable or an absolute path tends to name the project itself.
        move = moves[-1] if moves and re.fullmatch(r"[\w.][\w./-]*", moves[-1]) else ""
        files = project.fact(_files)
        steps = [move] if move.strip("./") else [move, ""]  # `cd ..` may only undo another
        folders = (join(folder, step) for step in steps for folder in folders_above(self.source.path))
        paths = (normpath(join(folder, name)) for folder in folders for name in names)
        if found := next((path for path in paths if path in files), None):
            return found
        endings = tuple("/" + normpath(join(move, name)).lstrip("./") for name in names)
        fitting = [path for path in files if f"/{path}".endswith(endings)]
        return fitting[0] if len(fitting) == 1 else ""

    def echoes(self) -> Iterator["Launch"]:
        """The places where the file prints this same command."""
        for echo in _echoes(self.source):
            if _spelling(echo.match) == _spelling(self.match):
                yield echo


def launches(source: Source) -> Iterator[Launch]:
    """The launches in a shell script, without those in comments, in strings or under another launcher."""
    for match in _LAUNCH.finditer(source.text):
        line = _line_up_to(source, match.start())
        unquoted = re.sub(r""""[^"]*"|'[^']*'""", "", line)
        launch = Launch(source, match, re.split("[;&|]", line)[-1])
        if re.search(r"""["']|(^|\s)#""", unquoted) or (match["options"] and not launch.is_torchrun):
            continue
        if not (_PRINTS.search(launch.lead) or _OTHER_LAUNCHER.search(launch.lead)):
            yield launch


@lru_cache(maxsize=1)
def _echoes(source: Source) -> list[Launch]:
    """Printed commands, other than those that are piped to something that may run them."""
    if not _PRINTS.search(source.text):
        return []
    # With blanks for its quotes, the text keeps its positions and a printed command reads like any other.
    matches = _LAUNCH.finditer(re.sub("[\"']", " ", source.text))
    found = (Launch(source, it, re.split("[;&|]", _line_up_to(source, it.start()))[-1]) for it in matches)
    return [it for it in found if _PRINTS.search(it.lead) and not _PIPED.match(it.following)]


def words(text: str) -> list[str]:
    return [re.sub("[\"']", "", word) for word in re.findall(WORD, text)]


def given_options(arguments: list[str]) -> dict[str, str]:
    """A command's options, each with its values, up to a redirection."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in arguments:
        if option := re.fullmatch(r"--?([A-Za-z][\w-]*)=?(.*)", word):
            values = found[option[1].replace("-", "_")] = [option[2]] if option[2] else []
        elif _REDIRECTION.match(word):
            values = []
        else:
            values.append(word)
    return {name: " ".join(values) for name, values in found.items()}


def _files(project: Project) -> set[str]:
    return {*project.sources, *project.unreadable}


@lru_cache(maxsize=3)
def _matches(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    return list(pattern.finditer(text))


def _line_up_to(source: Source, offset: int) -> str:
    """The logical line up to an offset, including earlier lines that end in a backslash."""
    first, _ = source.position(offset)
    while first > 1 and source.line(first - 1).endswith(("\\\n", "\\\r\n")):
        first -= 1
    return source.text[source.line_starts[first - 1] : offset]


def _spelling(match: re.Match[str]) -> str:
    """A command without its blanks, quotes and redirections."""
    command = _REDIRECTION.split(match.string[match.start() : match.end("arguments")])[0]
    return re.sub(r"""[\s\\"']""", "", command)

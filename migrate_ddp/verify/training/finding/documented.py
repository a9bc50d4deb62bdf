"""The commands that a project's documents and shell scripts give for a Python script.

They are untrusted text. It is only split into words here, and no part of it is ever run by a shell.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from codemods.analysis.inference.project import Project
from codemods.analysis.source.files import Source
from codemods.options import SHELL_SUFFIXES
from codemods.rules.ddp.launching.commands import Launch, launches

DOCUMENT_SUFFIXES = (".md", ".rst")
_ASSIGNMENT = re.compile(r"""(?m)^[ \t]*(?:export[ \t]+)?(\w+=(?:"[^"\n]*"|'[^'\n]*'|[^\s;&|]*))""")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?-([^{}]*))?\}")
_NO_PROSE = re.compile(r"[$>!%*\\-]+|\w+=.*|python3?|nohup|time|srun")
_MOVE = re.compile(r"\bcd[ \t]+([^\s;&|]+)")
_FIRST_WORD = re.compile(r"(?m)^[ \t$>]*([\w.-]+)(?= )")
_OPTIONAL = re.compile(r"\[--?[A-Za-z][^]\n]*\]")
_PHRASE = re.compile(r"<\w[\w /'.-]*\w>|\[[A-Za-z][\w /'.-]*\]|\{[A-Za-z][\w /'.-]*\}")
_TUPLE = re.compile(r"(?<= )\([\d.]+(?:, ?[\d.]*)+\)(?![^\s;])")
_REDIRECTION = re.compile(r"\d?>|<(?!\w.*>)")


@dataclass(frozen=True)
class Documented:
    script: str
    source: str
    """Where it was found, such as "README.md, line 12"."""
    words: tuple[str, ...] = ()
    """The script's arguments."""
    variables: dict[str, str] = field(default_factory=dict)
    spelling: str = ""
    """The script as the command names it, which tells the folder that it runs in."""


def commands(project: Project, files: Iterable[Source], installed: Mapping[str, str]) -> Iterator[Documented]:
    """`installed` holds the file behind each of the project's installed commands."""
    folders = {name for path in project.sources for name in path.split("/")[:-1]} | {".."}

    def known_move(move: re.Match[str]) -> str:
        """A README's first `cd` enters the clone, and its later ones often a folder of data."""
        return move[0] if move[1].strip("/").rpartition("/")[2] in folders else ""

    def as_script(word: re.Match[str]) -> str:
        return f"python {shlex.quote(installed[word[1]])}" if word[1] in installed else word[0]

    for file in files:
        is_shell = file.path.endswith(SHELL_SUFFIXES)
        text = file.text if is_shell else _MOVE.sub(known_move, _as_shell(file.text))
        text = _FIRST_WORD.sub(as_script, text)
        source = Source(file.path, file.encode(text))
        for launch in launches(source):
            if launch.is_torchrun or not (is_shell or all(map(_NO_PROSE.fullmatch, launch.lead.split()))):
                continue
            variables = _variables(launch)
            if (script := launch.started(project)) and (words := _words(launch, variables)) is not None:
                place = f"{file.path}, line {source.position(launch.start)[0]}"
                yield Documented(script, place, words, variables, launch.match["script"] or "")


def _as_shell(text: str) -> str:
    """Ends a command at a backtick, drops `[--optional]`, and keeps `<your data>` and `(0,1)` whole."""
    text = _OPTIONAL.sub("", re.sub(r"\\[ \t]+(?=\r?\n)", r"\\", text)).replace("`", ";")
    text = re.sub(r"\(([a-z]+(?: [a-z]+)+)\)", r"<\1>", _TUPLE.sub(r"'\g<0>'", text))
    return _PHRASE.sub(lambda phrase: re.sub("[ ']", "_", phrase[0]), text)


def _variables(launch: Launch) -> dict[str, str]:
    variables: dict[str, str] = {}
    for assignment in (*launch.earlier(_ASSIGNMENT), *re.findall(r"\w+=\S*", launch.lead)):
        name, _, value = assignment.partition("=")
        value = _expanded(value.strip("\"'"), variables)
        variables.pop(name, None)
        if not re.search("[$`]", value):
            variables[name] = value
    return variables


def _expanded(text: str, variables: dict[str, str]) -> str:
    """An unknown variable stays, as a placeholder."""
    return _VARIABLE.sub(lambda it: variables.get(it[1] or it[2], it[3] or it[0]), text)


def _words(launch: Launch, variables: dict[str, str]) -> tuple[str, ...] | None:
    try:
        words = shlex.split(_expanded(re.sub(r"\\\r?\n", " ", launch.match["arguments"]), variables))
    except ValueError:
        return None
    end = next((index for index, word in enumerate(words) if _REDIRECTION.match(word)), len(words))
    kept = (word for word in words[:end] if not re.fullmatch(r"\$\{?[@*].*|\.\.\.", word))
    return tuple(word for word in kept if word.isprintable())

"""Names the file, package, GPU or answer that the original lacked when it failed to train."""

import posixpath
import re
from collections.abc import Mapping

from migrate_ddp.errors import Refusal
from migrate_ddp.git.repository import SUBMODULE_MODE
from migrate_ddp.verify.sandbox import Sandbox
from migrate_ddp.verify.training.traces import Trace
from migrate_ddp.wording import some

_NO_MODULE = re.compile(r"(?:ModuleNotFound|Import)Error: No module named '([\w.]+)'")
_NO_ATTRIBUTE = re.compile(r"AttributeError: module '(\w+)[\w.]*' has no attribute '(\w+)'")
_NO_KEYWORD = re.compile(r"TypeError: (\w+)[\w.<>]*\(\) got an unexpected keyword argument '(\w+)'")
_NO_FILE = re.compile(
    r"(?:(?:No such file or directory|Read-only file system|Permission denied):|^FileNotFoundError.*? name =)"
    r" '([^']+)'|: (\S+): No such file or directory"
)
# What a program says when the data that it has just looked for is not there.
_NO_DATA = re.compile(
    r"^AssertionError|^exit code|num_samples|not (be )?found|not exist|no such|found 0|\bempty|'NoneType'",
    re.I,
)
_SETTING_LINE = re.compile(r"\w+:([^:]+\.(?:py|ya?ml|json|toml)):(\d+):")
_VERSION_ASSERTION = re.compile(rb"assert\b.*?(\w+)\.__version__.*\n(?:[ ~^]+\n)?AssertionError")
_PLACE = re.compile(r" \((\S+:\d+)\)$")


def package(trace: Trace) -> str:
    found = _NO_MODULE.match(trace.error)
    return found[1] if found else ""


def names_a_file(trace: Trace) -> bool:
    return bool(_NO_FILE.search(trace.error))


def path(trace: Trace) -> str:
    error = trace.error
    folders = [event["folder"] for event in trace.all("stand-in") if "folder" in event]
    if folders and not trace.all("call"):
        return str(folders[0])  # random images could not replace it
    if named := _NO_FILE.search(error):
        return named[1] or named[2]
    absent: list[str] = [event["path"] for event in trace.all("absent")]
    mentioned = [it for it in absent if it in error]
    return max(mentioned, key=len) if mentioned else absent[-1] if absent and _NO_DATA.search(error) else ""


def described(sandbox: Sandbox, commit: str, trace: Trace) -> str:
    """A sentence, or nothing if the run failed for another reason."""
    error, place = trace.error, _PLACE.search(trace.error)
    at = f" ({place[1]})" if place else ""
    if submodule := _empty_submodule(sandbox, commit, error):
        return f"The submodule `{submodule}` is missing{at}. `git submodule update --init` fetches it."
    if error.startswith("AssertionError") and (asserted := _VERSION_ASSERTION.search(trace.first.output)):
        return (
            f"The release of `{asserted[1].decode()}` that the script asserts is missing{at}. "
            "--python names another environment, and --patch can take the assertion out."
        )
    files = sandbox.repository.sources(commit).files
    if release := _other_release(error, files):
        return f"{release} is missing{at}. --python names another environment."
    if name := package(trace):
        if "." in name or name in _modules(files):
            return f"The module `{name}` is missing{at}."
        return f"The package `{name}` is missing from {sandbox.interpreter.executable}{at}."
    if error.startswith("EOFError: EOF when reading a line"):
        return f"The script asks a question{at}. It needs the option that turns the prompt off."
    if "CUDA error: invalid device ordinal" in error:
        return (
            f"A GPU is missing{at}: the script uses more than {sandbox.settings.gpus}. --gpus gives it more."
        )
    if (downloads := trace.all("download")) and "URLError" in error:
        return f"The download {downloads[-1]['url']} is missing{at}. --network allows it."
    if "URLError" in error or "ConnectionError" in error or "couldn't connect" in error:
        return f"A download is missing{at}. --network allows it."
    if (unset := trace.all("unset path")) and re.search("not NoneType|'NoneType' and 'str'", error):
        return f"A path is missing{at}: nothing is given for {some([it['flag'] for it in unset], 3)}."
    if file := path(trace):
        return f"`{file}` is missing{at}. {_pointer(sandbox, commit, trace, file)}".strip()
    if (variable := re.match(r"KeyError: '([A-Z][A-Z_\d]+)'", error)) and b"environ" in trace.first.output:
        return f"The environment variable {variable[1]} is missing{at}."
    return ""


def _modules(files: Mapping[str, bytes]) -> set[str]:
    return {it.removesuffix(".py") for it in "/".join(files).split("/")}


def _other_release(error: str, files: Mapping[str, bytes]) -> str:
    """The library whose interface the script expects, unless the error is about the project's own code."""
    if (found := _NO_ATTRIBUTE.match(error)) and found[1] not in _modules(files):
        return f"A release or build of `{found[1]}` that has `{found[2]}`"
    if found := _NO_KEYWORD.match(error):
        definition = re.compile(rf"\b(class|def)\s+{found[1]}\b".encode())
        if not any(map(definition.search, files.values())):
            return f"A release of the library in which `{found[1]}` takes `{found[2]}`"
    return ""


def _empty_submodule(sandbox: Sandbox, commit: str, error: str) -> str:
    """One that the error names and that is not checked out. Python imports its empty folder all the same."""
    repository, words = sandbox.repository, re.findall(r"[\w-]+", _PLACE.sub("", error))
    for name, entry in repository.tree(commit).items():
        is_named = entry.mode == SUBMODULE_MODE and posixpath.basename(name) in words
        if is_named and not any((repository.top / name).glob("*")):
            return name
    return ""


def _pointer(sandbox: Sandbox, commit: str, trace: Trace, file: str) -> str:
    """The option whose value leads to the file, or else the line of the project that names it."""
    wanted = posixpath.normpath(file)
    values = {posixpath.normpath(it["value"]): it["flag"] for it in trace.all("option")}
    if leading := [it for it in values if f"{wanted}/".startswith(f"{it}/")]:
        flag = values[max(leading, key=len)]
        return f"{flag if flag.startswith('-') else f'The argument `{flag}`'} points to it."
    parts = wanted.split("/")
    for text in ("/".join(parts[:end]) for end in range(len(parts), min(1, len(parts) - 1), -1)):
        try:
            lines = sandbox.repository.git("grep", "-InF", "--no-color", "-e", text, commit).splitlines()
        except Refusal:  # git found nothing
            continue
        places = [found for found in map(_SETTING_LINE.match, lines) if found]
        # The configuration file that the command names comes first.
        if best := min(places, key=lambda it: it[1] not in values, default=None):
            return f"No option points to it: {best[1]}:{best[2]} names it."
    return ""

"""Runs git without prompts, hooks or side effects, and removes credentials from its error messages.

GitPython only starts the commands. Its objects (`Commit`, `Tree`, `Diff`) cannot read a SHA-256 repository,
give an empty diff if a file's name is not UTF-8, and list a large tree four times slower than `git ls-tree`.
"""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import git

from migrate_ddp.errors import Refusal
from migrate_ddp.project.discovery import HOOK_VARIABLES

# In a URL: `user@` or `user:password@`, where the password may hold any character, and `?token=...`.
_CREDENTIALS = re.compile(
    r"(?<=://)(?:[^/\s:]*:(?!\d+/)\S*@|(?<!ssh://)[^/\s]*@)|(?<=\S)\?[\w-]+=[^\s']*",
)
# No hooks, and nothing that would leave a file or a daemon behind for a temporary index.
_CONFIGURATION = [f"core.hooksPath={os.devnull}", "core.fsmonitor=false", "core.splitIndex=false"]
_VARIABLES = {
    "GIT_OPTIONAL_LOCKS": "0",  # or `git status` rewrites the user's index
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_LFS_SKIP_DOWNLOAD_ERRORS": "1",  # a run seldom needs the weights that a server no longer has
}


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("", text)


def run(folder: Path, *arguments: str, **options: Any) -> str:
    return os.fsdecode(run_for_bytes(folder, *arguments, **options))


def run_for_bytes(
    folder: Path,
    *arguments: str,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    as_the_user: bool = False,
) -> bytes:
    """Runs `git ARGUMENTS` in `folder` and returns its output. Raises `Refusal` if it fails.

    With `as_the_user`, the user's hooks run, and git may ask for a password.
    """
    for name in HOOK_VARIABLES:
        os.environ.pop(name, None)
    # Hooks would inherit these settings. With literal pathspecs, a hook's "*.py" would match nothing.
    configuration, variables = ([], {}) if as_the_user else (_CONFIGURATION, _VARIABLES)
    command = getattr(git.Git(folder)(c=configuration), arguments[0])
    with tempfile.TemporaryFile() as stream:
        stream.write(stdin)
        stream.seek(0)
        status, output, errors = command(
            *arguments[1:],
            istream=stream,
            env={**variables, **(env or {})},
            with_extended_output=True,
            with_exceptions=False,
            stdout_as_string=False,
            strip_newline_in_stdout=False,
        )
    if status:
        raise Refusal(f"git {arguments[0]} failed: {without_credentials(errors).strip()}")
    return bytes(output)

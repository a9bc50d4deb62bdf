"""The user's git repository. Only new objects and one new branch are ever written to it."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import git

from migrate_ddp.discovery import Sources, read_limit, source_paths
from migrate_ddp.errors import Refusal

_URL = re.compile(r"[a-z][a-z0-9+]*://|[\w.-]+@[\w.-]+:")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_FILE_MODES = ("100644", "100755")
SUBMODULE_MODE = "160000"
LINK_MODE = "120000"
# No hooks, and nothing that would leave a file or a daemon behind for a temporary index.
_CONFIGURATION = [f"core.hooksPath={os.devnull}", "core.fsmonitor=false", "core.splitIndex=false"]


@dataclass(frozen=True)
class TreeEntry:
    mode: str
    sha: str


class Repository:
    """`project` is the folder that the user named, and `top` that of its work tree."""

    def __init__(self, project: Path) -> None:
        if not project.is_dir():
            raise Refusal(f"{project}: {'not a folder' if project.exists() else 'no such folder'}")
        self.project = project.resolve()
        try:
            self.top = Path(_run(self.project, "rev-parse", "--show-toplevel").removesuffix("\n"))
        except Refusal as error:
            if "not a git repository" not in str(error):
                raise
            raise Refusal(
                f"{project} is not in a git repository. Commit it to one (`git init`), or use "
                "`migrate-ddp fix`, which needs none."
            ) from error
        self.prefix = "".join(f"{part}/" for part in self.project.relative_to(self.top).parts)

    def git(self, *arguments: str, **options: Any) -> str:
        return _run(self.top, *arguments, **options).removesuffix("\n")

    def listing(self, *arguments: str) -> list[str]:
        return self.git(arguments[0], "-z", *arguments[1:]).split("\0")[:-1]

    @cached_property
    def git_folder(self) -> Path:
        return self.top / self.git("rev-parse", "--git-common-dir")

    def report_folder(self, branch: str, command: str) -> Path:
        return self.git_folder / "migrate-ddp" / quote(branch, safe="") / command

    def commit_of(self, revision: str) -> str:
        try:
            return self.git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except Refusal as error:
            cause = "has no commits yet" if revision == "HEAD" else f"has no branch or commit {revision!r}"
            raise Refusal(f"{self.top} {cause}") from error

    def tree(self, commit: str) -> dict[str, TreeEntry]:
        rows = (row.split("\t", 1) for row in self.listing("ls-tree", "-r", commit))
        return {path: TreeEntry(*details.split()[::2]) for details, path in rows}

    def sources(self, commit: str) -> Sources:
        """The project's files as committed."""
        entries = {
            path.removeprefix(self.prefix): entry
            for path, entry in self.tree(commit).items()
            if path.startswith(self.prefix) and entry.mode in _FILE_MODES
        }
        if not entries:
            raise Refusal(f"no file in {self.project} is committed to the repository at {self.top}")
        reader = git.Git(self.top)
        try:
            files = {
                path: reader.get_object_data(entries[path].sha)[3][: read_limit(path)]
                for path in source_paths(entries)
            }
        finally:
            reader.clear_cache()
        return Sources(self.project, files)

    def changed_files(self, base: str, commit: str) -> list[str]:
        """The project's files that `commit` adds or changes."""
        options = ("-r", "--name-only", "--diff-filter=d", f"--relative={self.prefix}")
        return self.listing("diff-tree", *options, base, commit)

    def uncommitted(self) -> list[str]:
        """The project's files that differ from HEAD, and its source files that git does not track."""
        rows = self.listing("status", "--porcelain", "--no-renames", "-uall", "--", self.prefix or ".")
        untracked = source_paths([row[3:] for row in rows if row.startswith("??")])
        changed = [row[3:] for row in rows if not row.startswith("??")]
        return [path.removeprefix(self.prefix) for path in (*changed, *untracked)]

    def require_new_branch(self, name: str) -> None:
        try:
            valid = self.git("check-ref-format", "--branch", name) == name
        except Refusal:
            valid = False
        if not valid:
            raise Refusal(f"{name!r} is not a valid name for a branch")
        for taken in self.git("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads").splitlines():
            if f"{taken}/".startswith(f"{name}/") or name.startswith(f"{taken}/"):
                raise Refusal(
                    f"the branch {taken} exists and is never overwritten. Choose another name with "
                    "--branch, or delete that branch first."
                )

    def commit(self, parent: str, changes: Mapping[str, bytes], message: str) -> str:
        """A commit that belongs to no branch yet, built in an index of its own."""
        existing = self.tree(parent)
        rows = []
        for name, content in changes.items():
            path = self.prefix + name
            mode = existing[path].mode if path in existing else _FILE_MODES[0]
            if mode not in _FILE_MODES:
                raise Refusal(f"{path} is a link or a submodule, and is in the way of a new file")
            rows.append(f"{mode} {self.git('hash-object', '-w', '--stdin', stdin=content)}\t{path}\0")
        with _temporary_index() as index:
            self.git("read-tree", parent, env=index)
            self.git("update-index", "-z", "--index-info", stdin=os.fsencode("".join(rows)), env=index)
            tree = self.git("write-tree", env=index)
        return self._commit_tree(tree, parent, message)

    def reworded(self, commit: str, message: str) -> str:
        return self._commit_tree(f"{commit}^{{tree}}", f"{commit}^", message)

    def create_branch(self, name: str, commit: str) -> None:
        # The empty old value makes git refuse if the branch has appeared meanwhile.
        self.git("update-ref", "-m", "migrate-ddp", f"refs/heads/{name}", commit, "", env=self._identity)

    def export(self, commit: str, folder: Path) -> None:
        """Check `commit` out as a repository of its own, which borrows this one's objects."""
        folder.mkdir(parents=True)
        _run(folder, "init", "--template=", f"--object-format={'sha1' if len(commit) == 40 else 'sha256'}")
        own = folder / ".git"
        (own / "objects/info/alternates").write_bytes(os.fsencode(self.git_folder / "objects"))
        if (self.git_folder / "shallow").exists():
            shutil.copy(self.git_folder / "shallow", own)
        tags = self.git("for-each-ref", "--format=create %(refname) %(objectname)", "refs/tags")
        updates = [*tags.splitlines(), f"update HEAD {commit}", ""]
        _run(folder, "update-ref", "--no-deref", "--stdin", stdin=os.fsencode("\n".join(updates)))
        # Run from the user's repository, whose filters (LFS, line ends) decide what the files hold.
        place = {"GIT_DIR": self.git("rev-parse", "--absolute-git-dir"), "GIT_WORK_TREE": str(folder)}
        place["GIT_INDEX_FILE"] = str(own / "index")
        _run(folder, "read-tree", "--no-recurse-submodules", commit, env=place)
        _run(folder, "checkout-index", "--all", env=place)

    def _commit_tree(self, tree: str, parent: str, message: str) -> str:
        return self.git("commit-tree", tree, "-p", parent, stdin=os.fsencode(message), env=self._identity)

    @cached_property
    def _identity(self) -> dict[str, str]:
        """The tool signs for itself where git does not know who the user is."""
        variables: dict[str, str] = {}
        for role in ("AUTHOR", "COMMITTER"):
            try:
                self.git("var", f"GIT_{role}_IDENT")
            except Refusal:
                variables |= _signing_as(role)
        return variables


def is_url(target: str) -> bool:
    return bool(_URL.match(target)) and not os.path.exists(target)


def clone(url: str) -> Path:
    """Clone into the current folder, under the name that `git clone` would choose."""
    folder = Path(re.split("[/:]", url.rstrip("/").removesuffix("/.git"))[-1].removesuffix(".git")).absolute()
    if folder.exists():
        raise Refusal(f"{folder} exists already. Name that folder instead of the URL, or move it away.")
    _run(Path(), "clone", "--quiet", "--", url, str(folder))
    return folder


def initialise(folder: Path, message: str) -> None:
    """Make a folder a repository, with all that it holds as the first commit."""
    _run(folder, "init")
    _run(folder, "add", "--force", ".")
    _run(
        folder, "commit", "--no-gpg-sign", "-m", message, env=_signing_as("AUTHOR") | _signing_as("COMMITTER")
    )


def _signing_as(role: str) -> dict[str, str]:
    return {f"GIT_{role}_NAME": "migrate-ddp", f"GIT_{role}_EMAIL": "migrate-ddp@localhost"}


def _run(folder: Path, *arguments: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> str:
    # Inherited from a hook or `git rebase --exec`, these would aim commands for a copy at the original.
    for name in ("GIT_DIR", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):
        os.environ.pop(name, None)
    # Without optional locks, `git status` does not rewrite the user's index.
    variables = {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "GIT_LITERAL_PATHSPECS": "1"}
    command = getattr(git.Git(folder)(c=_CONFIGURATION), arguments[0])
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
        raise Refusal(f"git {arguments[0]} failed: {_CREDENTIALS.sub('', errors).strip()}")
    return os.fsdecode(output)


@contextmanager
def _temporary_index() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory(prefix="migrate-ddp-") as folder:
        yield {"GIT_INDEX_FILE": os.path.join(folder, "index")}

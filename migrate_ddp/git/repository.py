"""The user's git repository. Only new objects and the migration's branch are written to it."""

import io
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from migrate_ddp.errors import Refusal
from migrate_ddp.git.command import run, run_for_bytes, without_credentials
from migrate_ddp.project.discovery import Sources, read_limit, source_paths, without_other_files

_URL = re.compile(r"[a-z][a-z0-9+]*://|[\w.-]+@[\w.-]+:")
_FILE_MODES = ("100644", "100755")
_MOST_PATH_ARGUMENTS = 200
SUBMODULE_MODE = "160000"
LINK_MODE = "120000"


@dataclass(frozen=True)
class TreeEntry:
    mode: str
    sha: str


class Repository:
    """The repository that holds the folder `project`.

    `top` is the root of its work tree, and `prefix` the path from there to the project, such as "" or "src/".
    """

    def __init__(self, project: Path) -> None:
        if not project.is_dir():
            raise Refusal(f"{project}: {'not a folder' if project.exists() else 'no such folder'}")
        self.project = project.resolve()
        try:
            self.top = Path(run(self.project, "rev-parse", "--show-toplevel").removesuffix("\n"))
        except Refusal as error:
            if "not a git repository" not in str(error):
                raise
            raise Refusal(
                f"{project} is not in a git repository. Commit it to one (`git init`), or use "
                "`migrate-ddp fix`, which needs none."
            ) from error
        self.prefix = "".join(f"{part}/" for part in self.project.relative_to(self.top).parts)

    def git(self, *arguments: str, **options: Any) -> str:
        return run(self.top, *arguments, **options).removesuffix("\n")

    def succeeds(self, *arguments: str) -> bool:
        try:
            self.git(*arguments)
        except Refusal:
            return False
        return True

    def listing(self, *arguments: str) -> list[str]:
        """Runs a git command with `-z`, and returns the fields of its output."""
        return self.git(arguments[0], "-z", *arguments[1:]).split("\0")[:-1]

    @cached_property
    def git_folder(self) -> Path:
        return self.top / self.git("rev-parse", "--git-common-dir")

    @property
    def records(self) -> Path:
        """The folder, inside `.git`, that holds reports and decisions."""
        return self.git_folder / "migrate-ddp"

    def branch_records(self, branch: str) -> Path:
        return self.records / quote(branch, safe="")

    def report_folder(self, branch: str, command: str) -> Path:
        return self.branch_records(branch) / command

    def commit_of(self, revision: str) -> str:
        """Resolves a revision. As in `git switch`, a branch wins over a tag of the same name."""
        if revision != "HEAD" and (tip := self.branch_tip(revision)):
            return tip
        try:
            return self.git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except Refusal as error:
            cause = "has no commits yet" if revision == "HEAD" else f"has no branch or commit {revision!r}"
            raise Refusal(f"{self.top} {cause}") from error

    def commits(self, base: str, tip: str) -> list[str]:
        """Lists the commits of `base..tip`, the oldest first."""
        return self.git("rev-list", "--reverse", f"{base}..{tip}").split()

    def is_ancestor(self, commit: str, of: str) -> bool:
        return self.succeeds("merge-base", "--is-ancestor", commit, of)

    def tree(self, commit: str, paths: Collection[str] = ()) -> dict[str, TreeEntry]:
        """Lists a commit's files by path. With `paths`, it may leave out all the others."""
        few = paths if len(paths) <= _MOST_PATH_ARGUMENTS else ()
        rows = (row.split("\t", 1) for row in self.listing("ls-tree", "-r", commit, "--", *few))
        return {path: TreeEntry(*details.split()[::2]) for details, path in rows}

    def blobs(self, shas: Iterable[str]) -> dict[str, bytes]:
        """Reads the contents of many blobs with one git process."""
        request = "".join(f"{sha}\n" for sha in set(shas))
        answer = io.BytesIO(run_for_bytes(self.top, "cat-file", "--batch", stdin=request.encode()))
        contents = {}
        for header in answer:
            sha, *details = header.decode().split()
            if details == ["missing"]:
                raise Refusal(f"the object {sha} is missing from {self.top}")
            contents[sha] = answer.read(int(details[1]) + 1)[:-1]
        return contents

    def sources(self, commit: str) -> Sources:
        """Reads the project's source files from a commit."""
        entries = {
            path.removeprefix(self.prefix): entry
            for path, entry in self.tree(commit).items()
            if path.startswith(self.prefix) and entry.mode in _FILE_MODES
        }
        if not entries:
            raise Refusal(f"no file in {self.project} is committed to the repository at {self.top}")
        shas = {path: entries[path].sha for path in source_paths(entries)}
        contents = self.blobs(shas.values())
        files = {path: contents[sha][: read_limit(path)] for path, sha in shas.items()}
        return Sources(self.project, without_other_files(files))

    def differences(self, old: str, new: str) -> dict[str, tuple[str | None, str | None]]:
        """Maps each changed file of the project to its old and new blob, or None where absent."""
        rows = self.listing("diff-tree", "-r", "--no-renames", f"--relative={self.prefix}", old, new)
        found = {}
        for details, path in zip(rows[::2], rows[1::2], strict=True):
            old_mode, new_mode, old_sha, new_sha, _ = details.removeprefix(":").split()
            found[path] = (
                old_sha if old_mode in _FILE_MODES else None,
                new_sha if new_mode in _FILE_MODES else None,
            )
        return found

    def changed_files(self, base: str, commit: str) -> list[str]:
        """Lists the project's files that `commit` adds or changes."""
        options = ("-r", "--name-only", "--diff-filter=d", f"--relative={self.prefix}")
        return self.listing("diff-tree", *options, base, commit)

    def uncommitted(self) -> list[str]:
        """Lists the project's modified files and its untracked source files."""
        rows = self.listing("status", "--porcelain", "--no-renames", "-uall", "--", self.prefix or ".")
        untracked = source_paths([row[3:] for row in rows if row.startswith("??")])
        untracked = [path for path in untracked if "." in os.path.basename(path)]
        changed = [row[3:] for row in rows if not row.startswith("??")]
        return [path.removeprefix(self.prefix) for path in (*changed, *untracked)]

    def branches(self) -> dict[str, str]:
        """Maps each branch to its tip."""
        rows = self.git("for-each-ref", "--format=%(refname:lstrip=2) %(objectname)", "refs/heads")
        return dict(row.split(" ") for row in rows.splitlines())

    def branch_tip(self, name: str) -> str | None:
        return self.branches().get(name)

    def branch_in_the_way(self, name: str) -> str | None:
        """Returns the branch that blocks `name`. Git cannot have both "a" and "a/b"."""
        clashes = (
            it for it in self.branches() if f"{it}/".startswith(f"{name}/") or name.startswith(f"{it}/")
        )
        return next(clashes, None)

    def require_branch_name(self, name: str) -> None:
        if (
            name.startswith("-")
            or name == "HEAD"
            or not self.succeeds("check-ref-format", f"refs/heads/{name}")
        ):
            raise Refusal(f"{name!r} is not a valid name for a branch")

    def require_new_branch(self, name: str) -> None:
        self.require_branch_name(name)
        if taken := self.branch_in_the_way(name):
            raise Refusal(
                f"the branch {taken} exists and is never overwritten. Choose another name with --branch, "
                "delete that branch first, or rebuild it with `migrate-ddp review`."
            )

    def checkouts_of(self, branch: str) -> list["Repository"]:
        folder = self.git("for-each-ref", "--format=%(worktreepath)", f"refs/heads/{branch}")
        return [Repository(Path(folder))] if os.path.isdir(folder) else []

    def switch_files(self, old: str, new: str) -> None:
        """Updates the work tree and the index as `git switch` would. Local changes are never overwritten."""
        self.succeeds("update-index", "--refresh")
        self.git("read-tree", "-m", "-u", old, new)

    def commit(self, parent: str, changes: Mapping[str, bytes], message: str) -> str:
        """Creates a commit on no branch. It uses a temporary index, so the user's is untouched."""
        existing = self.tree(parent, [self.prefix + name for name in changes])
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

    def cherry_pick(self, commit: str, onto: str) -> str:
        """Cherry-picks without a work tree, and returns the new commit. Refuses on a conflict."""
        patch = run(self.top, "diff-tree", "--patch", "--binary", "--full-index", f"{commit}^", commit)
        with _temporary_index() as index:
            self.git("read-tree", onto, env=index)
            if patch:
                self.git(
                    "apply", "--cached", "--3way", "--whitespace=nowarn", stdin=os.fsencode(patch), env=index
                )
            tree = self.git("write-tree", env=index)
        details = self.git("rev-list", "-1", "--no-commit-header", "--format=%an%n%ae%n%aI%n%B", commit)
        *author, message = details.split("\n", 3)
        variables = dict(zip(("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_AUTHOR_DATE"), author, strict=True))
        return self._commit_tree(tree, onto, message, **variables)

    def move_branch(self, name: str, old: str, new: str) -> None:
        """Moves a branch from `old` to `new`, atomically. An empty `old` creates the branch."""
        self.git(
            "update-ref",
            "--create-reflog",
            "-m",
            "migrate-ddp",
            f"refs/heads/{name}",
            new,
            old,
            env=self._identity,
        )

    def export(self, commit: str, folder: Path) -> None:
        """Checks `commit` out into a new repository, which shares this one's objects (git alternates)."""
        folder.mkdir(parents=True)
        object_format = "sha1" if len(commit) == 40 else "sha256"
        # No template, so that the user's hooks are not copied. GitPython rejects `--template`, even if empty.
        run(folder, "init", f"--object-format={object_format}", env={"GIT_TEMPLATE_DIR": ""})
        own = folder / ".git"
        (own / "objects/info/alternates").write_bytes(os.fsencode(self.git_folder / "objects"))
        run(folder, "config", "core.autocrlf", self.git("config", "--default=false", "core.autocrlf"))
        if (self.git_folder / "shallow").exists():
            shutil.copy(self.git_folder / "shallow", own)
        tags = self.git("for-each-ref", "--format=create %(refname) %(objectname)", "refs/tags")
        updates = [*tags.splitlines(), f"update HEAD {commit}", ""]
        run(folder, "update-ref", "--no-deref", "--stdin", stdin=os.fsencode("\n".join(updates)))
        # The checkout uses the user's GIT_DIR, so that their filters (LFS, line ends) apply.
        place = {"GIT_DIR": self.git("rev-parse", "--absolute-git-dir"), "GIT_WORK_TREE": str(folder)}
        place["GIT_INDEX_FILE"] = str(own / "index")
        run(folder, "read-tree", "--no-recurse-submodules", commit, env=place)
        run(folder, "checkout-index", "--all", "--index", env=place)

    def _commit_tree(self, tree: str, parent: str, message: str, **author: str) -> str:
        variables = self._identity | author
        return self.git("commit-tree", tree, "-p", parent, stdin=os.fsencode(message), env=variables)

    @cached_property
    def _identity(self) -> dict[str, str]:
        """Variables that name migrate-ddp as author and committer, if git has no identity for the user."""
        variables: dict[str, str] = {}
        for role in ("AUTHOR", "COMMITTER"):
            try:
                self.git("var", f"GIT_{role}_IDENT")
            except Refusal:
                variables |= _our_identity(role)
        return variables


def is_url(target: str) -> bool:
    return bool(_URL.match(target)) and not os.path.exists(target)


def name_in(url: str) -> str:
    """Returns the folder name that `git clone` would choose."""
    path = without_credentials(url).rstrip("/").removesuffix("/.git")
    return re.split("[/:]", path)[-1].removesuffix(".git")


def clone(url: str) -> Path:
    """Clones into the current folder, and returns the clone."""
    folder = Path(name_in(url)).absolute()
    if folder.exists():
        raise Refusal(f"{folder} exists already. Name that folder instead of the URL, or move it away.")
    run(Path(), "clone", "--quiet", "--", url, str(folder))
    return folder


def initialise(folder: Path, message: str) -> None:
    """Runs `git init` in a folder, and commits all its files."""
    run(folder, "init")
    run(folder, "add", "--force", ".")
    run(
        folder,
        "commit",
        "--no-gpg-sign",
        "-m",
        message,
        env=_our_identity("AUTHOR") | _our_identity("COMMITTER"),
    )


def _our_identity(role: str) -> dict[str, str]:
    return {f"GIT_{role}_NAME": "migrate-ddp", f"GIT_{role}_EMAIL": "migrate-ddp@localhost"}


@contextmanager
def _temporary_index() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory(prefix="migrate-ddp-") as folder:
        yield {"GIT_INDEX_FILE": os.path.join(folder, "index")}

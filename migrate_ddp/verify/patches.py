"""`--patch`: edits that both sides get for verification, and that no branch holds."""

import re
import tempfile
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path

from migrate_ddp.errors import Refusal
from migrate_ddp.git.repository import Repository
from migrate_ddp.verify.line_numbers import shared_lines

_WORD = re.compile(rb"\w+|\s+|.")


class Patch:
    """A patch against HEAD. Unlike git, it also fits a commit that changes other parts of the same lines."""

    def __init__(self, repository: Repository, file: Path) -> None:
        self._repository, self._file = repository, file
        self._edits = self._read()
        """Each file before and after the patch."""
        self.applied_to = cache(self._commit_on)
        """A commit's patched child, which belongs to no branch."""

    def _read(self) -> dict[str, tuple[bytes, bytes]]:
        repository = self._repository
        try:
            with tempfile.TemporaryDirectory(prefix="migrate-ddp-") as folder:
                index = {"GIT_INDEX_FILE": f"{folder}/index"}
                repository.git("read-tree", "HEAD", env=index)
                options = "--cached", "--whitespace=nowarn"
                repository.git("apply", *options, stdin=self._file.read_bytes(), env=index)
                tree = repository.git("write-tree", env=index)
        except (Refusal, OSError) as error:
            raise Refusal(f"--patch: {self._file} cannot be applied to HEAD: {error}") from error
        pairs = repository.differences("HEAD", tree)
        if not pairs or len(pairs) != len(repository.listing("diff-tree", "-r", "--name-only", "HEAD", tree)):
            raise Refusal(f"--patch: {self._file} must change files in {repository.project}, and no others")
        blobs = repository.blobs(sha for pair in pairs.values() for sha in pair if sha)
        edits = {}
        for path, (old, new) in pairs.items():
            if new is None:
                raise Refusal(
                    f"--patch: {self._file} may add and change files, but it removes or links {path}"
                )
            edits[path] = blobs[old] if old else b"", blobs[new]
        return edits

    def _commit_on(self, commit: str) -> str:
        repository = self._repository
        entries = repository.tree(commit, [repository.prefix + path for path in self._edits])
        changes = {}
        for path, (old, new) in self._edits.items():
            entry = entries.get(repository.prefix + path)
            target = repository.blobs([entry.sha])[entry.sha] if entry else b""
            changes[path] = new if target == old else self._merged(path, old, new, target)
        return repository.commit(commit, changes, "Apply the patch for verification\n")

    def _merged(self, path: str, *contents: bytes) -> bytes:
        old, new, target = (content.splitlines(keepends=True) for content in contents)
        moved = {-1: -1, **shared_lines(old, target), len(old): len(target)}
        for first, end, lines in reversed(_edits(old, new)):
            is_appended = first == end and first - 1 in moved
            place = moved[first - 1] + 1 if is_appended else moved.get(first)
            if place is not None and target[place : place + end - first] == old[first:end]:
                target[place : place + end - first] = lines
                continue
            start = moved[max(index for index in moved if index < first)] + 1
            stop = moved[min(index for index in moved if index >= end)]
            text = _merged_words(b"".join(old[first:end]), b"".join(lines), b"".join(target[start:stop]))
            if text is None:
                raise Refusal(
                    f"--patch: {self._file} and the migration both change {path}:{first + 1}. "
                    "Make that edit in another place, or commit it."
                )
            target[start:stop] = text.splitlines(keepends=True)
        return b"".join(target)


def _edits(old: Sequence[bytes], new: Sequence[bytes]) -> list[tuple[int, int, Sequence[bytes]]]:
    """Each range of `old` that changes, and what takes its place."""
    opcodes = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [(first, end, new[start:stop]) for kind, first, end, start, stop in opcodes if kind != "equal"]


def _merged_words(old: bytes, new: bytes, target: bytes) -> bytes | None:
    """For lines that both change: each edit needs the words beside it, in exactly one place of `target`."""
    words = _WORD.findall(old)
    for first, end, replacement in _edits(words, _WORD.findall(new)):
        before, after = b"".join(words[max(first - 2, 0) : first]), b"".join(words[end : end + 1]).strip()
        wanted = b"".join([before, *words[first:end], after])
        if not before or target.count(wanted) != 1:
            return None
        target = target.replace(wanted, b"".join([before, *replacement, after]))
    return target
